"""`backstay timeline`: what has happened, from the ledger."""

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from backstay.cli.columns import columns
from backstay.cli.feedback_shared import folder_of
from backstay.cli.operating import AsJson, Folder, failures_reported

EXAMPLE = "Example: backstay timeline --window 6h"


def register(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(timeline)


def timeline(
    window: Annotated[str, typer.Option(metavar="DURATION", help="How far back to look.")] = "24h",
    limit: Annotated[int, typer.Option(metavar="N", help="How many, up to 1000.")] = 200,
    state: Folder = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="A config that names the state folder."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what has happened: outages, failovers, quarantines, reloads, alerts and drills."""
    import msgspec

    from backstay.ledger import timeline as stored
    from backstay.ledger.store import ledger_in

    with (
        failures_reported(as_json),
        Console(stderr=True).status("Reading the ledger"),
        ledger_in(folder_of(state, config)) as database,
        database.reading() as connection,
    ):
        found = stored.timeline(connection, window, limit, time.time())
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(found)))
        return
    if not found:
        typer.echo("Nothing happened in that time. A longer --window looks further back.")
        return
    if len(found) == limit:
        typer.echo(f"These are the newest {limit}; --limit sets how many.")
    rows = [["Time (UTC)", "Level", "Kind", "What"]]
    for event in reversed(found):  # a terminal shows its last lines
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(event.time_s))
        request = f" [{event.request_id}]" if event.request_id else ""
        rows.append([when, event.level, event.kind, event.text + request])
    typer.echo("\n".join(columns(rows)))
