"""`backstay check`: validate a config and warn of weak settings."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

EXAMPLE = "Example: backstay check examples/isolation.yaml --strict"


def check(
    file: Annotated[
        Path, typer.Argument(readable=False, help="The config, or - for standard input.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on a warning.")] = False,
) -> None:
    """Validate a config and warn of weak settings. No replica is contacted."""
    from backstay.config.faults import printable
    from backstay.config.load import load_file
    from backstay.config.warnings import weak_settings
    from backstay.records.problem import Problem

    try:
        config, written = load_file(file)
    except Problem as problem:
        if as_json:
            report = {"valid": False, "errors": str(problem).split("\n"), "warnings": []}
            typer.echo(json.dumps(report, indent=2))
        raise
    warnings = weak_settings(config, written)
    settings = {"listen": str(config.listen), "admin": str(config.admin.listen)}
    settings["state"] = str(config.state)
    names = {
        "replicas": [replica.label for replica in config.replicas],
        "models": list(config.models),
        "tenants": list(config.tenants),
        "lanes": [lane.name for lane in config.lanes],
    }
    limits = config.limits.model_dump(mode="json", exclude_defaults=True)
    if as_json:
        summary = {"valid": True, "errors": [], "warnings": warnings, **settings, **names}
        typer.echo(json.dumps(summary | {"limits": limits}, indent=2))
    else:
        names["limits"] = [f"{key}={value}" for key, value in limits.items()]
        table = Table(show_header=False, box=None, pad_edge=False)
        table.add_column(style="bold")
        table.add_column(overflow="fold")
        for key, text in (settings | {k: _listed(v) for k, v in names.items()}).items():
            table.add_row(key, Text(printable(text)))
        Console().print(table)
        typer.echo()
        for warning in warnings:
            typer.echo(f"warning: {warning}")
        count = f"{len(warnings) or 'no'} warning{'' if len(warnings) == 1 else 's'}"
        typer.echo(f"The config is valid, with {count}.")
    if strict and warnings:
        raise typer.Exit(1)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(names[:20]) + more or "none set"
