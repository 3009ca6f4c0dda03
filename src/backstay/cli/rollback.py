"""`backstay rollback`: send a model's new traffic back to its earlier version."""

import json
from typing import Annotated

import typer

from backstay.cli.operating import Admin, AsJson, State, failures_reported

EXAMPLE = "Example: backstay rollback my-model"


def rollback(
    model: Annotated[
        str | None, typer.Argument(help="The model. May be left out if only one has versions.")
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION",
            help="The version to go back to.",
            show_default="the one listed before the newest that has weight",
        ),
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Split by the config's weights again.")
    ] = False,
    admin: Admin = None,
    state: State = None,
    as_json: AsJson = False,
) -> None:
    """Send a model's new requests to its earlier version. Exits 1 if that has no replica ready."""
    import msgspec

    from backstay.records.problem import Problem
    from backstay.records.status import SplitStatus
    from backstay.runtime.admin_client import AdminPort

    with failures_reported(as_json):
        if undo and to is not None:
            raise Problem("--undo takes no version; leave out --to")
        route = "/api/rollback/undo" if undo else "/api/rollback"
        query = {key: value for key, value in (("model", model), ("to", to)) if value is not None}
        split = AdminPort(admin, state).change(route, SplitStatus, **query)
    is_ok = undo or any(version.share and version.ready for version in split.versions)
    if as_json:
        typer.echo(json.dumps({"ok": is_ok} | msgspec.to_builtins(split), indent=2))
    elif undo:
        shares = (f" {v.name!r} gets {v.share * 100:.3g}%." for v in split.versions if v.share)
        typer.echo(f"{split.model!r} is not rolled back.{''.join(shares)}")
    else:
        typer.echo(f"{split.model!r} is rolled back to {split.rolled_back_to!r}.")
        if not is_ok:
            typer.echo("No replica of that version is ready, so others serve until one is.")
    if not is_ok:
        raise typer.Exit(1)
