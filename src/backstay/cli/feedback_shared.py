"""The options, the ledger and the printing that `backstay feedback`'s commands share."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backstay.cli.columns import columns
from backstay.cli.operating import failures_reported

if TYPE_CHECKING:
    from backstay.backends.database import Database

ConfigFile = Annotated[
    Path | None, typer.Option(metavar="FILE", readable=False, help="The config file.")
]


def folder_of(state: Path | None, config: Path | None) -> Path:
    from backstay.config.load import load_config

    return state or (load_config(config).state if config else Path("backstay-state"))


@contextlib.contextmanager
def opened(state: Path | None, config: Path | None, as_json: bool) -> Iterator["Database"]:
    """It erases expired reports first, since `serve` may not be running to do so."""
    from backstay.backends.database import Unusable
    from backstay.backends.erasure import empty_log
    from backstay.ledger import feedback
    from backstay.ledger.store import ledger_in

    with failures_reported(as_json), ledger_in(folder_of(state, config)) as database:
        with contextlib.suppress(Unusable):  # a full disk must not stop a read
            with database.writing() as connection:
                expired = feedback.expire(connection, time.time())
            if expired:
                with database.reading() as connection:
                    empty_log(connection)
        yield database


def done(what: str, count: int, as_json: bool) -> None:
    typer.echo(json.dumps({"ok": True, "count": count}) if as_json else f"{what}: {count:,}")


def say(line: str) -> None:
    from backstay.config.faults import printable

    typer.echo(printable(line))


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        lines = columns([[cell or "-" for cell in row] for row in (titles, *rows)])
        typer.echo("\n" + "\n".join(lines) + "\n")
