"""`backstay cost`: what serving cost, and what tenants are charged."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from backstay.cli.operating import AsJson, Folder, failures_reported

EXAMPLE = "Example: backstay cost --month 2026-01 --by tenant --csv > charges.csv"

By = Literal["detail", "tenant", "model", "day", "session", "serving", "replica"]


def register(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(cost)


def cost(
    *,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="The start, such as 2026-01-31T18:00."),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The end, which is left out.", show_default="now"),
    ] = None,
    month: Annotated[
        str | None, typer.Option(metavar="YYYY-MM", help="A calendar month, or `this` or `last`.")
    ] = None,
    window: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="The window's length.", show_default="30d"),
    ] = None,
    time_zone: Annotated[
        str | None,
        typer.Option(metavar="ZONE", help="Where days begin.", show_default="costs.time_zone"),
    ] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this tenant's charges.")
    ] = None,
    session: Annotated[
        str | None, typer.Option(metavar="NAME", help="Look a session up by name or pseudonym.")
    ] = None,
    top: Annotated[
        int, typer.Option("--limit", "--top", metavar="N", help="How many sessions to list.")
    ] = 10,
    by: Annotated[
        By | None,
        typer.Option(
            metavar="TABLE",
            help="One table: tenant, model, day, session, detail (day, tenant and model), "
            "serving (the cost per million tokens) or replica.",
        ),
    ] = None,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print one table as CSV, by default detail.")
    ] = False,
    as_json: AsJson = False,
    state: Folder = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help="Take token prices from here, and GPU prices for time that had none.",
            show_default="those that serve last ran with",
        ),
    ] = None,
) -> None:
    """Show what serving cost, and the charges by tenant, model, day and session."""
    import time

    import msgspec

    from backstay.cli.cost_text import lines
    from backstay.config.faults import printable
    from backstay.config.load import load_config
    from backstay.ledger.cost.export import check, export
    from backstay.ledger.cost.report import Question, report
    from backstay.ledger.cost.window import Asked
    from backstay.ledger.store import ledger_in
    from backstay.records.problem import Problem
    from backstay.storage.state import StateFolder

    question = Question(Asked(start, until, month, window, time_zone), tenant, session, top)
    with failures_reported(as_json), Console(stderr=True).status("Reading the ledger"):
        if as_json and as_csv:
            raise Problem("--json and --csv are two formats; leave one out")
        given = load_config(config, state=state) if config else None
        folder = state or (given.state if given else Path("backstay-state"))
        with ledger_in(folder) as ledger, ledger.reading() as connection:
            secret = b""
            if session is not None:
                by = by or "session"
                if (folder / "secret").exists():  # without it, only a pseudonym can match
                    secret = StateFolder(folder).secret()
            found = report(connection, question, time.time(), given, secret)
        check(found, by)
    if as_json:
        typer.echo(msgspec.json.encode(found))
    elif as_csv:
        typer.echo(export(found, by or "detail").encode(), nl=False)
        for note in found.notes:
            typer.echo(printable(note), err=True)
    else:
        typer.echo("\n".join(lines(found, by)))
