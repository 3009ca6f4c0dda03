"""The `backstay` command."""

import sys

import typer

from backstay import __version__
from backstay.cli import (
    alerts,
    check,
    cost,
    demo,
    drain,
    drill,
    feedback,
    plan,
    quarantine,
    reload,
    replay,
    requests,
    rollback,
    serve,
    sim,
    slo,
    slo_rules,
    status,
    tainted,
    timeline,
)
from backstay.records.problem import Problem

app = typer.Typer(
    help="Keep self-hosted LLM inference up.",
    epilog="Example: backstay serve --replica http://127.0.0.1:8000",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"backstay {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    pass


app.command(epilog=demo.EXAMPLE)(demo.demo)
app.command(epilog=serve.EXAMPLE)(serve.serve)
app.command(epilog=status.EXAMPLE)(status.status)
app.command(epilog=drain.EXAMPLE)(drain.drain)
app.command(epilog=drain.UNDRAIN_EXAMPLE)(drain.undrain)
app.command(epilog=reload.EXAMPLE)(reload.reload)
app.command(epilog=rollback.EXAMPLE)(rollback.rollback)
app.command(epilog=quarantine.EXAMPLE)(quarantine.quarantine)
app.command(epilog=tainted.EXAMPLE)(tainted.tainted)
for module in (slo, slo_rules, alerts, requests, cost, feedback, timeline, plan, drill):
    module.register(app)
app.command(epilog=check.EXAMPLE)(check.check)
app.command(epilog=replay.EXAMPLE)(replay.replay)
app.command(epilog=sim.EXAMPLE)(sim.sim)


def run() -> None:
    try:
        app(prog_name="backstay")
    except Problem as problem:
        print(f"backstay: {problem}", file=sys.stderr)
        sys.exit(2)
