"""`backstay alerts`: show firing and recent alerts, or send a test."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from backstay.cli import probe
from backstay.cli.operating import Admin, AsJson, State, failures_reported

if TYPE_CHECKING:
    from backstay.records.alert import Alert, AlertReport

EXAMPLE = "Example: backstay alerts --test --recipient on-call"
_MOST_SHOWN = 20


def alerts(
    admin: Admin = None,
    state: State = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="Take the state folder from this config."
        ),
    ] = None,
    test: Annotated[
        bool, typer.Option("--test", help="Send a test alert. Exit 1 if a receiver misses it.")
    ] = False,
    recipient: Annotated[
        str | None, typer.Option(metavar="NAME", help="The test's recipient.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show firing and recent alerts, with what to do and when each clears."""
    import msgspec

    from backstay.config.load import load_config
    from backstay.records.alert import Alert
    from backstay.records.problem import Problem
    from backstay.runtime.alerts_client import AlertsPort, read_alerts

    with failures_reported(as_json):
        if recipient is not None and not test:
            raise Problem("--recipient is for a test alert; add --test")
        state = state or (load_config(config).state if config else None)
        if test:
            with Console(stderr=True).status("Sending"):
                port = AlertsPort(admin, state)
                sent = port.change("/api/alerts/test", Alert, recipient=recipient or "")
        else:
            report = read_alerts(admin, state)
    if as_json:
        typer.echo(msgspec.json.encode(sent if test else report))
    elif test:
        _print_alert(sent)
    else:
        _print_report(report)
    if test and not all(d.settled and not d.error for d in sent.deliveries.values()):
        raise typer.Exit(1)


def _print_report(report: "AlertReport") -> None:
    for alert in report.firing:
        _print_alert(alert)
        typer.echo()
    if not report.firing:
        typer.echo("No alert is firing.")
    if report.recent:
        table = Table(box=None, pad_edge=False)
        table.add_column("Recent", overflow="fold", min_width=22)
        for heading in ("Severity", "Fired", "Resolved", "Delivery"):
            table.add_column(heading, overflow="fold")
        for a in report.recent[:_MOST_SHOWN]:
            times = _when(a.started_s), _when(a.resolved_s or 0)
            cells = f"{a.name} {a.objective}", a.severity, *times, _delivery(a)
            table.add_row(*map(_text, cells))
        Console().print(table)
    if len(report.recent) > _MOST_SHOWN:
        typer.echo(f"--json has {len(report.recent) - _MOST_SHOWN} more.")
    for note in report.notes:
        typer.echo(f"note: {_text(note)}")


def _print_alert(alert: "Alert") -> None:
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for heading, text in (
        ("Firing", f"{alert.name}, severity {alert.severity}, since {_when(alert.started_s)}"),
        ("What", alert.summary),
        ("Recipient", alert.recipient),
        ("To do", alert.action),
        ("Clears", alert.clears),
        ("Delivery", _delivery(alert)),
    ):
        table.add_row(heading, _text(text))
    Console().print(table)


def _delivery(alert: "Alert") -> str:
    last = "firing" if alert.resolved_s is None else "resolved"
    told = [
        f"{name}: {d.error or ('delivered' if d.settled == last else 'waiting')}"
        for name, d in alert.deliveries.items()
    ]
    return "; ".join(told) or "no receiver"


def _text(text: str) -> Text:
    from backstay.config.faults import printable

    return Text(printable(text))


def _when(unix_s: float) -> str:
    try:
        return datetime.fromtimestamp(unix_s, UTC).strftime("%Y-%m-%d %H:%MZ")
    except (OverflowError, ValueError, OSError):
        return "?"


def register(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(alerts)
    app.command(epilog=probe.EXAMPLE)(probe.probe)
