"""`backstay tainted`: list the requests that a corrupted replica may have answered wrongly."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from backstay.cli.operating import AsJson, failures_reported

if TYPE_CHECKING:
    from collections.abc import Iterator

    from backstay.records.taint import TaintReport

EXAMPLE = "Example: backstay tainted --state backstay-state --json"


def tainted(
    state: Annotated[
        Path, typer.Option(metavar="DIR", readable=False, help="The state folder.")
    ] = Path("backstay-state"),
    as_json: AsJson = False,
) -> None:
    """List the requests that a corrupted replica served since its last good canary."""
    import os

    import msgspec

    from backstay.config.faults import printable
    from backstay.records.problem import Problem
    from backstay.storage.tainted_requests import report_taints

    with failures_reported(as_json), Console(stderr=True).status("Reading the journal"):
        if not os.path.isfile(state / "version"):
            raise Problem(
                f"{state} is not a state folder that can be read; name serve's with --state"
            )
        reports = report_taints(state)
    if as_json:
        typer.echo(msgspec.json.encode(reports))
    elif not reports:
        typer.echo("The canaries have found no replica wrong.")
    else:
        typer.echo("\n\n".join("\n".join(map(printable, _lines(report))) for report in reports))


def _lines(report: "TaintReport") -> "Iterator[str]":
    """Laid out by hand, because a Rich table takes minutes over a day's requests."""
    window, requests = report.window, report.requests
    until = "now" if window.until_s is None else _iso(window.until_s)
    yield f"Replica {window.replica} ({window.identity.model}), {_iso(window.from_s)} to {until}"
    yield f"Reason: {window.reason}"
    if window.was_cut_short:
        yield "It still served when the canaries stopped watching: later answers may be wrong too."
    if report.journal_from_s is None:
        yield "The journal no longer covers this window: it is empty."
    elif not report.is_covered:
        begins = _iso(report.journal_from_s)
        yield f"The journal no longer covers this window: it begins at {begins}."
    if report.journal_damaged:
        yield "Part of the journal is damaged, so requests may be missing."
    yield f"Requests: {len(requests):,}"
    if requests:
        width = max(len("Tenant"), *(len(request.tenant) for request in requests))
        yield f"{'Request':28}  {'Tenant':{width}}  {'Arrived':24}  {'Seconds':>8}  Served there"
        for r in requests:
            took, share = f"{r.duration_s:8.2f}", "partly" if r.partly else "wholly"
            yield f"{r.id:28}  {r.tenant:{width}}  {_iso(r.time_s)}  {took}  {share}"


def _iso(unix_s: float) -> str:
    try:
        when = datetime.fromtimestamp(unix_s, UTC)
    except (OverflowError, ValueError, OSError):
        return "?"
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")
