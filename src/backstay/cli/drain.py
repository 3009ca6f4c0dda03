"""`backstay drain` and `undrain`: take a replica out of service, and put it back."""

import json
import time
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from backstay.cli.operating import Admin, AsJson, State, failures_reported

if TYPE_CHECKING:
    from backstay.records.status import GatewayStatus, ReplicaStatus
    from backstay.runtime.admin_client import AdminPort

EXAMPLE = "Example: backstay drain gpu-1 --timeout 5m"
UNDRAIN_EXAMPLE = "Example: backstay undrain gpu-1"
_POLL_S = 0.25

Name = Annotated[str, typer.Argument(help="The replica, as `backstay status` names it.")]


def drain(
    name: Name,
    move: Annotated[
        bool,
        typer.Option("--move", help="Take to other replicas the requests that can go on there."),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Drain it even if it is a model's last replica.")
    ] = False,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long to wait for its requests.")
    ] = "10m",
    admin: Admin = None,
    state: State = None,
    as_json: AsJson = False,
) -> None:
    """Stop new requests to a replica, and wait for its running ones. Exits 1 if some remain."""
    from backstay.records.status import GatewayStatus
    from backstay.runtime.admin_client import AdminPort

    with failures_reported(as_json):
        timeout_s = _seconds(timeout)
        port = AdminPort(admin, state)
        gateway = port.change("/api/drain", GatewayStatus, replica=name, move=move, force=force)
        left = _wait(port, name, gateway, timeout_s)
    if as_json:
        report = {"ok": not left, "replica": name, "drained": True, "requests_in_flight": left}
        typer.echo(json.dumps(report, indent=2))
    elif left:
        mend = "" if move else ", or add --move"
        typer.echo(
            f"{name!r} is drained, but {left} of its requests still run after {timeout_s:g} s; "
            f"run this again to wait longer{mend}"
        )
    else:
        typer.echo(f"{name!r} is drained, and nothing runs on it.")
    if left:
        raise typer.Exit(1)


def undrain(name: Name, admin: Admin = None, state: State = None, as_json: AsJson = False) -> None:
    """Let a drained replica take requests again."""
    from backstay.config.faults import printable
    from backstay.records.status import GatewayStatus
    from backstay.runtime.admin_client import AdminPort

    with failures_reported(as_json):
        gateway = AdminPort(admin, state).change("/api/undrain", GatewayStatus, replica=name)
    replica = _find(gateway, name)
    exclusions = replica.exclusions if replica else {}
    if as_json:
        report = {"ok": True, "replica": name, "drained": False, "exclusions": exclusions}
        typer.echo(json.dumps(report | {"state": replica.state if replica else None}, indent=2))
        return
    typer.echo(f"{name!r} is not drained, and is {replica.state if replica else 'not configured'}.")
    for source, reason in exclusions.items():
        typer.echo(printable(f"It is still excluded ({source}): {reason}"))


def _wait(port: "AdminPort", name: str, gateway: "GatewayStatus", timeout_s: float) -> int:
    """The requests that are left on it."""
    from backstay.records.advice import DRAIN
    from backstay.runtime.admin_client import NoAnswer

    deadline_s = time.monotonic() + timeout_s
    with Console(stderr=True).status("") as progress:
        while replica := _find(gateway, name):
            if DRAIN not in replica.exclusions:
                raise NoAnswer(f"{name!r} was undrained while this waited for its requests")
            left, wait_s = replica.requests_in_flight, deadline_s - time.monotonic()
            if not left or wait_s <= 0:
                return left
            progress.update(f"Requests still running: {left}. Waiting up to {wait_s:.0f} s")
            time.sleep(min(_POLL_S, wait_s))
            gateway = port.status().gateway or gateway
    return 0


def _find(gateway: "GatewayStatus", name: str) -> "ReplicaStatus | None":
    return next((replica for replica in gateway.replicas if replica.name == name), None)


def _seconds(timeout: str) -> float:
    from pydantic import TypeAdapter, ValidationError

    from backstay.config.values import Seconds
    from backstay.records.problem import Problem

    try:
        return TypeAdapter[float](Seconds).validate_python(timeout)
    except ValidationError:
        raise Problem("--timeout: write a time above zero, such as 30s or 5m") from None
