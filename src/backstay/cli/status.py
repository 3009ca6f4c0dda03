"""`backstay status`: show the state of a running Backstay."""

import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from backstay.cli.operating import Admin, AsJson, State

if TYPE_CHECKING:
    from backstay.console.report import StatusReport, Totals
    from backstay.records.status import GatewayStatus

EXAMPLE = "Example: backstay status --admin 127.0.0.1:8081"


def status(admin: Admin = None, state: State = None, as_json: AsJson = False) -> None:
    """Show replicas, lanes, totals and bottlenecks. Exits 1 if the gateway cannot serve."""
    import msgspec

    from backstay.runtime.admin_client import NoAnswer, fetch_status

    try:
        report = fetch_status(admin, state)
    except NoAnswer as silence:
        if as_json:
            typer.echo(msgspec.json.encode({"ready": False, "reason": str(silence)}))
        typer.echo(f"backstay: {silence}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        show(Console(), report)
    if not report.ready:
        raise typer.Exit(1)


def show(console: Console, report: "StatusReport") -> None:
    uptime = _since(report.started_s)
    verdict = (
        _text("ready", "green") if report.ready else _text(f"NOT READY: {report.reason}", "red")
    )
    console.print(_text(f"Backstay {report.version}, up {uptime}: ") + verdict)
    if report.gateway:
        _replicas(console, report.gateway)
        _domains(console, report.gateway)
        _splits(console, report.gateway)
        _lanes(console, report.gateway)
        _tenants(console, report.gateway, report.totals)
    if report.totals:
        _totals(console, report.totals)
    if report.bottlenecks:
        console.print()
    for found in report.bottlenecks:
        style = "" if found.verdict == "fine" else "yellow"
        console.print(_text(found.sentence, style), soft_wrap=True)
    if report.warnings:
        console.print()
    for warning in report.warnings:
        console.print(_text("warning: ", "yellow") + _text(warning))


def _replicas(console: Console, gateway: "GatewayStatus") -> None:
    rows = [
        (
            replica.name,
            replica.engine,
            replica.state
            + ("" if replica.breaker == "closed" else f", breaker {replica.breaker}")
            + (", excluded" if replica.exclusions else ""),
            _of(replica.requests_in_flight, replica.max_concurrency),
            _of(replica.tokens_in_flight, replica.max_batch_tokens),
            replica.load.waiting,
            None if replica.load.kv_use is None else f"{replica.load.kv_use:.0%}",
        )
        for replica in gateway.replicas
    ]
    _table(console, ["Replica", "Engine", "State"], ["Requests", "Tokens", "Waiting", "KV"], rows)
    lost = {name for outage in gateway.outages for name in outage.replicas}
    for outage in gateway.outages:
        what = f"{outage.kind} {outage.name} is lost, with its {len(outage.replicas)} replica(s)"
        console.print(_text(f"{what}, for {_since(outage.since_s)}: {outage.reason}", "red"))
    for replica in gateway.replicas:
        if replica.name in lost:
            continue
        if replica.reason:
            console.print(_text(f"{replica.name} is {replica.state}: {replica.reason}", "yellow"))
        elif replica.canary and replica.canary.state == "unknown":
            console.print(_text(f"{replica.name} is unchecked: {replica.canary.reason}"))
        for source, reason in replica.exclusions.items():
            console.print(_text(f"{replica.name} is excluded ({source}): {reason}", "yellow"))
    served: dict[str, list[bool]] = {}
    for replica in gateway.replicas:
        for model in replica.models:
            usable = replica.state == "ready" and replica.breaker != "open"
            served.setdefault(model.name, []).append(usable and not replica.exclusions)
    models = [(name, _of(sum(ready), len(ready))) for name, ready in served.items()]
    _table(console, ["Model"], ["Replicas ready"], models)


def _domains(console: Console, gateway: "GatewayStatus") -> None:
    rows = [
        (
            f"{domain.kind} {domain.name}" + (" (near)" if domain.is_near else ""),
            "lost" if domain.is_lost else "up" if domain.ready else "none ready",
            _of(domain.ready, domain.replicas),
            domain.requests_in_flight,
        )
        for domain in sorted(gateway.domains, key=lambda domain: domain.name)
        if domain.kind != "node" or domain.replicas > 1
    ]
    _table(console, ["Domain", "State"], ["Replicas ready", "Requests"], rows)


def _splits(console: Console, gateway: "GatewayStatus") -> None:
    rows = [
        (
            split.model,
            (own.name or "(none)") + (" (earlier)" if own.name == (split.earlier or "") else ""),
            f"{own.weight:g}",
            f"{own.share * 100:.3g}%",
            _of(own.ready, own.replicas),
        )
        for split in gateway.splits
        for own in split.versions
    ]
    _table(console, ["Model", "Version"], ["Weight", "Share", "Replicas ready"], rows)
    for split in gateway.splits:
        if split.rolled_back_s is not None:
            what = f"{split.model} is rolled back to {split.rolled_back_to}"
            mend = "`backstay rollback --undo` ends that"
            console.print(_text(f"{what}, for {_since(split.rolled_back_s)}; {mend}", "yellow"))


def _lanes(console: Console, gateway: "GatewayStatus") -> None:
    rows = [
        (
            lane.name,
            lane.max_input_tokens or "any",
            _of(lane.running, lane.concurrency),
            _of(lane.queued, lane.queue),
        )
        for lane in gateway.lanes
    ]
    _table(console, ["Lane"], ["Longest prompt", "Running", "Queued"], rows)
    for lane in gateway.lanes:
        if lane.shed:
            console.print(_text(f"{lane.name} has shed {lane.shed:,} request(s) for lost capacity"))


def _tenants(console: Console, gateway: "GatewayStatus", totals: "Totals | None") -> None:
    rows = [
        (
            tenant.name,
            tenant.priority,
            tenant.requests_in_flight,
            tenant.users_in_flight,
            totals.by_tenant.get(tenant.name, 0) if totals else None,
        )
        for tenant in gateway.tenants
    ]
    _table(console, ["Tenant", "Priority"], ["In flight", "Users", "Ended"], rows)


def _totals(console: Console, totals: "Totals") -> None:
    _table(console, ["Outcome"], ["Requests"], list(totals.by_outcome.items()))
    _table(console, ["Reason"], ["Requests"], list(totals.by_reason.items()))
    console.print(
        f"\nSince the start: requests {totals.requests:,}, "
        f"input tokens {totals.input_tokens:,}, output tokens {totals.output_tokens:,}",
        highlight=False,
    )


def _table(
    console: Console, words: list[str], numbers: list[str], rows: Sequence[Iterable[object]]
) -> None:
    if not rows:
        return
    table = Table(box=None, pad_edge=False)
    for title in words:
        table.add_column(title, overflow="fold")
    for title in numbers:
        table.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(_text(_cell(value)) for value in row))
    console.print()
    console.print(table)


def _cell(value: object) -> str:
    if value is None:
        return "?"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _since(unix_s: float) -> timedelta:
    return timedelta(seconds=max(0, int(time.time() - unix_s)))


def _of(used: int, limit: int | None) -> str:
    return f"{used:,}" if limit is None else f"{used:,}/{limit:,}"


def _text(words: str, style: str = "") -> Text:
    """Names and reasons come from configs and engines, so they are neither markup nor controls."""
    from backstay.config.faults import printable

    return Text(printable(words), style)
