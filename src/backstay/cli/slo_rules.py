"""`backstay slo rules`: the objectives' alerts, as Prometheus rules."""

from pathlib import Path
from typing import Annotated

import typer

from backstay.cli import slo
from backstay.cli.operating import AsJson, failures_reported

EXAMPLE = "Example: backstay slo rules --config backstay.yaml > backstay.rules.yml"


def rules(
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="The config, or - for standard input."),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            readable=False,
            help="Without --config, use the objectives that serve last ran with here.",
            show_default="backstay-state",
        ),
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="Look only at this scrape job.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write Prometheus rules for the objectives' burn rates, and for Backstay's own death."""
    import json

    from backstay.config.load import load_config
    from backstay.ledger.alerting import prometheus, watched
    from backstay.records.problem import Problem

    with failures_reported(as_json):
        if job is not None and not (job.isprintable() and 0 < len(job) <= 256):
            raise Problem("--job: write 1 to 256 printable characters")
        folder, notes = state or Path("backstay-state"), []
        if config:
            own = watched.of(load_config(config))
        elif state or folder.exists():
            own = watched.load(folder)
        else:
            own = watched.Watched()
            notes.append("these are the default objective's rules; give --config for your own")
    for note in (*notes, *own.cautions):
        typer.echo(f"warning: {note}", err=True)
    document = prometheus.rules(own, job)
    if as_json:
        typer.echo(json.dumps(document, indent=2, ensure_ascii=False))
    else:
        comments = "".join(f"# {caution}\n" for caution in own.cautions)
        typer.echo((comments + prometheus.as_yaml(document)).encode(), nl=False)


def register(app: typer.Typer) -> None:
    slo.group.command(epilog=EXAMPLE)(rules)
