"""What the commands that operate a running Backstay share."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

Admin = Annotated[
    str | None,
    typer.Option(
        metavar="H:P",
        help="The admin address.",
        show_default="the state folder's, else 127.0.0.1:8081",
    ),
]
State = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        readable=False,
        help="The state folder. BACKSTAY_ADMIN_TOKEN overrides its token.",
        show_default="backstay-state",
    ),
]
Folder = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        readable=False,
        help="The state folder.",
        show_default="the config's, else backstay-state",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


@contextlib.contextmanager
def failures_reported(as_json: bool) -> Iterator[None]:
    """A refusal exits 2, and a Backstay that does not answer exits 1."""
    from backstay.records.problem import Problem
    from backstay.runtime.admin_client import NoAnswer

    try:
        yield
    except (Problem, NoAnswer) as failure:
        if as_json:
            typer.echo(json.dumps({"ok": False, "error": str(failure)}, indent=2))
        if isinstance(failure, Problem):
            raise
        typer.echo(f"backstay: {failure}", err=True)
        raise typer.Exit(1) from None
