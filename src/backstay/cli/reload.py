"""`backstay reload`: make a running Backstay read its config file again."""

import json

import typer

from backstay.cli.operating import Admin, AsJson, State, failures_reported

EXAMPLE = "Example: backstay reload --state /var/lib/backstay"


def reload(admin: Admin = None, state: State = None, as_json: AsJson = False) -> None:
    """Apply serve's config file anew, dropping no request. A bad one changes nothing."""
    from backstay.config.faults import printable
    from backstay.records.reload import Reloaded
    from backstay.runtime.admin_client import AdminPort

    with failures_reported(as_json):
        reloaded = AdminPort(admin, state).change("/api/reload", Reloaded)
    if as_json:
        report = {"ok": True, "changes": reloaded.changes, "warnings": reloaded.warnings}
        typer.echo(json.dumps(report, indent=2))
        return
    for line in (*reloaded.changes, *(f"warning: {warning}" for warning in reloaded.warnings)):
        typer.echo(printable(line))
    count = len(reloaded.changes)
    typer.echo(f"Reloaded, with {count or 'no'} change{'' if count == 1 else 's'}.")
