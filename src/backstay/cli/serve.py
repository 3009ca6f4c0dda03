"""`backstay serve`: run the gateway and its control process."""

import functools
import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from backstay.cli.operating import Folder

EXAMPLE = "Example: backstay serve --replica http://127.0.0.1:8000 --replica http://127.0.0.1:8001"


def serve(
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="The config, or - for standard input."),
    ] = None,
    replica: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="An engine, besides the config's. May be repeated."),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="H:P", help="The gateway's address.", show_default="127.0.0.1:8080"),
    ] = None,
    admin: Annotated[
        str | None,
        typer.Option(metavar="H:P", help="The admin address.", show_default="127.0.0.1:8081"),
    ] = None,
    state: Folder = None,
) -> None:
    """Run the gateway and its control process. Ctrl-C lets open requests finish, then stops."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is a config to reload
    from backstay.config.load import load_config
    from backstay.config.schema import Config
    from backstay.runtime import supervisor

    def announce(running: Config) -> None:
        scheme = "https" if running.tls else "http"
        typer.echo(f"gateway  {scheme}://{running.listen}\nadmin    http://{running.admin.listen}")

    load = functools.partial(
        load_config, config, replicas=replica or (), listen=listen, admin=admin, state=state
    )
    # Standard input and pipes can be read only once.
    on_disk = config is not None and config != Path("-") and os.path.isfile(config)
    supervisor.serve(load(), announce, load if on_disk else None)
