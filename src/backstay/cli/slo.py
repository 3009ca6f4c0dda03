"""`backstay slo`: objectives, their budgets and their burn."""

import typer

group = typer.Typer(
    help="Objectives, their budgets and their burn.",
    epilog="Example: backstay slo report",
    no_args_is_help=True,
)


def register(app: typer.Typer) -> None:
    app.add_typer(group, name="slo")
