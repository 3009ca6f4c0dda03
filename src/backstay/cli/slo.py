"""`backstay slo`: objectives, their budgets and their burn."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from backstay.cli.operating import AsJson, Folder
from backstay.records.problem import Problem

if TYPE_CHECKING:
    from backstay.ledger.questions import Question
    from backstay.ledger.reports import SloReport

group = typer.Typer(
    help="Objectives, their budgets and their burn.",
    epilog="Example: backstay slo report",
    no_args_is_help=True,
)


def register(app: typer.Typer) -> None:
    app.add_typer(group, name="slo")


def _option(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text, show_default=False)


File = Annotated[
    Path | None,
    typer.Argument(
        readable=False,
        show_default=False,
        help="CSV or JSON Lines with time and outcome, or - for standard input, in place of "
        "the ledger.",
    ),
]
ConfigFile = Annotated[
    Path | None, _option("FILE", "Take the objectives from here, and not from the last serve.")
]
Name = Annotated[str | None, _option("NAME", "One of the config's objectives.")]
Target = Annotated[str | None, _option("SHARE", "A target, such as 0.999 or 99.9%.")]
Tenant = Annotated[str | None, _option("NAME", "Count only this tenant.")]
Model = Annotated[str | None, _option("NAME", "Count only this model.")]
Version = Annotated[str | None, _option("NAME", "Count only this version.")]
OverQuota = Annotated[str | None, _option("bad|apart", "How a tenant's over-quota 429s count.")]
Cancelled = Annotated[str | None, _option("bad|apart", "How cancelled requests count.")]
Retries = Annotated[str | None, _option("counted|apart", "How clients' retries count.")]
Length = Annotated[str | None, _option("DURATION", "A window up to now or --until, such as 7d.")]
Month = Annotated[str | None, _option("YYYY-MM", "A calendar month, or `this` or `last`.")]
Since = Annotated[str | None, _option("TIME", "The window's start, which counts.", "--from")]
Until = Annotated[str | None, _option("TIME", "The window's end, which does not.")]
Zone = Annotated[str | None, _option("ZONE", "For months, and for times that name no zone.")]


@group.command(epilog="Example: backstay slo report --by-tenant --month last --csv")
def report(
    context: typer.Context,
    file: File = None,
    state: Folder = None,
    config: ConfigFile = None,
    name: Name = None,
    target: Target = None,
    tenant: Tenant = None,
    model: Model = None,
    version: Version = None,
    over_quota: OverQuota = None,
    cancelled: Cancelled = None,
    client_retries: Retries = None,
    window: Length = None,
    month: Month = None,
    since: Since = None,
    until: Until = None,
    time_zone: Zone = None,
    by_tenant: Annotated[
        bool, typer.Option("--by-tenant", help="Make each tenant's SLA statement for a month.")
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for spreadsheets.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show each objective's SLI, error budget and burn.

    With FILE, --target or --name the JSON is one object. Otherwise it is a list.
    """
    import msgspec

    from backstay.cli import slo_text

    with _problems_reported(as_json):
        if as_csv and as_json:
            raise Problem("choose one of --csv and --json")
        question = _question(context)
        found = _reports(question, file, state, config, by_tenant=by_tenant)
    if as_json:
        typer.echo(msgspec.json.encode(found[0] if question.is_of_one and not by_tenant else found))
    elif as_csv:
        typer.echo(slo_text.as_csv(found).encode(), nl=False)
    else:
        typer.echo(slo_text.statement(found) if by_tenant else slo_text.reports(found))


@group.command(epilog="Example: backstay slo gate --name completion && ./release.sh")
def gate(
    context: typer.Context,
    file: File = None,
    state: Folder = None,
    config: ConfigFile = None,
    name: Name = None,
    target: Target = None,
    tenant: Tenant = None,
    model: Model = None,
    version: Version = None,
    over_quota: OverQuota = None,
    cancelled: Cancelled = None,
    client_retries: Retries = None,
    window: Length = None,
    month: Month = None,
    since: Since = None,
    until: Until = None,
    time_zone: Zone = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also exit 1 on no events or an incomplete window.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Exit 1 if an objective has no error budget left, so that a pipeline can freeze releases."""
    import msgspec

    from backstay.cli import slo_text
    from backstay.ledger.release_gate import judge

    with _problems_reported(as_json):
        verdict = judge(_reports(_question(context), file, state, config), strict=strict)
    typer.echo(msgspec.json.encode(verdict) if as_json else slo_text.gate(verdict))
    if not verdict.ok:
        raise typer.Exit(1)


@group.command("import", epilog="Example: backstay slo import openslo.yaml >> backstay.yaml")
def import_openslo(
    file: Annotated[
        Path, typer.Argument(readable=False, help="OpenSLO v1 YAML, or - for standard input.")
    ],
    latency: Annotated[
        Literal["first_token", "token_gap"], typer.Option(help="What a threshold metric measures.")
    ] = "first_token",
    unit: Annotated[
        Literal["ms", "s"] | None,
        typer.Option(help="A threshold's unit.", show_default="ms from 20 up, else s"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn OpenSLO v1 targets and windows into `slos:`, and say what could not be carried over."""
    from backstay.ledger import openslo

    with _problems_reported(as_json):
        imported = openslo.read(file, latency, unit)
    if as_json:
        typer.echo(json.dumps({"slos": imported.slos, "notes": imported.notes}, indent=2))
    else:
        typer.echo(imported.as_yaml(), nl=False)
        for note in imported.notes:
            typer.echo(f"note: {note}", err=True)


def _question(context: typer.Context) -> "Question":
    from backstay.ledger.questions import Question

    given = {key: own for key, own in context.params.items() if key in Question.__struct_fields__}
    return Question(**given, is_of_file=context.params["file"] is not None)


def _reports(
    question: "Question",
    file: Path | None,
    state: Path | None,
    config: Path | None,
    *,
    by_tenant: bool = False,
) -> list["SloReport"]:
    import time

    from rich.console import Console

    from backstay.ledger import inquiry

    if by_tenant and file:
        raise Problem("a statement is made from the ledger; for a file, give --tenant")
    with Console(stderr=True).status("Counting"):
        if file:
            return [inquiry.of_file(question, file, state, config, time.time())]
        return inquiry.of_ledger(question, state, config, time.time, by_tenant=by_tenant)


@contextlib.contextmanager
def _problems_reported(as_json: bool) -> Iterator[None]:
    """Unlike `failures_reported`, it loads no HTTP client, which a report has no time for."""
    try:
        yield
    except Problem as problem:
        if as_json:
            typer.echo(json.dumps({"ok": False, "error": str(problem)}, indent=2))
        raise
