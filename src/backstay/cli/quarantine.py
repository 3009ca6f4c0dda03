"""`backstay quarantine`: list the requests that crashed engines, or let one be sent again."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from backstay.cli.operating import Admin, AsJson, State, failures_reported

EXAMPLE = "Example: backstay quarantine --clear 3fa1c09e5b7d2264"


def quarantine(
    clear: Annotated[
        str | None, typer.Option(metavar="FINGERPRINT", help="Let this request be sent again.")
    ] = None,
    admin: Admin = None,
    state: State = None,
    as_json: AsJson = False,
) -> None:
    """List the requests that are refused because they crashed engines."""
    import msgspec

    from backstay.records.status import GatewayStatus
    from backstay.runtime.admin_client import AdminPort, NoAnswer

    with failures_reported(as_json):
        port = AdminPort(admin, state)
        if clear is not None:
            gateway = port.change("/api/quarantine/clear", GatewayStatus, fingerprint=clear)
        elif (found := port.status().gateway) is not None:
            gateway = found
        else:
            raise NoAnswer("the gateway process does not answer; see serve's log")
    if as_json:
        typer.echo(msgspec.json.encode(gateway.quarantined))
    elif not gateway.quarantined:
        typer.echo("No request is in quarantine.")
    else:
        table = Table("Fingerprint", "Tenant", "Seconds left", box=None, pad_edge=False)
        for entry in gateway.quarantined:
            table.add_row(entry.fingerprint, Text(entry.tenant), f"{entry.left_s:.0f}")
        Console().print(table)
