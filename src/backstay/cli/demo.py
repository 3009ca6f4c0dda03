"""`backstay demo`: a small fleet, the gateway and some callers, all on this machine."""

import functools
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from backstay.runtime.demo import Demo
    from backstay.runtime.demo_fleet import Starter

EXAMPLE = "Example: backstay demo --duration 30s"
REFRESH_S = 0.5
REPRINT_S = 10.0  # where the output is not a terminal


class Engine(StrEnum):
    SIM = "sim"
    LLAMACPP = "llamacpp"


def demo(
    engine: Annotated[
        Engine, typer.Option(help="Six simulated replicas, or two real llama.cpp servers.")
    ] = Engine.SIM,
    model: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.gguf",
            exists=True,
            dir_okay=False,
            help="The model for llama.cpp. By default a small one is downloaded.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="H:P", help="The gateway's address.", show_default="8080, if free"),
    ] = None,
    admin: Annotated[
        str | None,
        typer.Option(metavar="H:P", help="The admin address.", show_default="8081, if free"),
    ] = None,
    duration: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Stop after this long.", show_default="until Ctrl-C"),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON at the start, and one at the end.")
    ] = False,
) -> None:
    """Run replicas, the gateway and some callers, two of whom misbehave."""
    from backstay.config.values import parse_duration
    from backstay.records.problem import Problem
    from backstay.runtime.demo import run

    try:
        duration_s = None if duration is None else parse_duration(duration)
    except ValueError as error:
        raise Problem(f"--duration: {error}") from None
    if model and engine is Engine.SIM:
        raise Problem("simulated replicas load no --model; add --engine llamacpp")
    watch = _watch_as_json if as_json else _watch
    run(_fleet(engine, model), listen=listen, admin=admin, duration_s=duration_s, watch=watch)


def _fleet(engine: Engine, model: Path | None) -> "Starter":
    from backstay.runtime import demo_fleet, gguf_model, llamacpp

    if engine is Engine.SIM:
        return demo_fleet.simulated
    server = llamacpp.find_server()
    model = model or gguf_model.small_model(lambda step: typer.echo(step, err=True))
    typer.echo("Starting llama.cpp", err=True)
    return functools.partial(demo_fleet.real, server, model.absolute())


async def _watch(running: "Demo") -> None:
    import asyncio

    limits = running.fleet.config["limits"]
    # Not through Rich, which would break the long lines.
    typer.echo(
        f"{running.fleet.about}\n"
        f"A prompt may have {limits['max_input_tokens']:,} tokens, and a user "
        f"{limits['per_user_concurrency']} requests at once.\n\n"
        f"gateway  {running.url}\nadmin    http://{running.admin}\nconsole  {running.console}\n\n"
        f"Open the console to watch. Its link holds the admin token, so Drain works there.\n"
        f"Try these in another terminal. Ctrl-C stops the demo.\n\n"
        f"{running.curl}\n\n{running.status_command}\n"
    )
    console = Console()
    if console.is_terminal:
        with Live(_table(running), console=console, auto_refresh=False) as live:
            while True:
                try:
                    await asyncio.sleep(REFRESH_S)
                finally:  # at the end too
                    live.update(_table(running), refresh=True)
    while True:
        try:
            await asyncio.sleep(REPRINT_S)
        finally:
            console.print(_table(running), "")


async def _watch_as_json(running: "Demo") -> None:
    import asyncio

    import msgspec

    start = {
        "simulated": running.fleet.simulated,
        "gateway": running.url,
        "admin": f"http://{running.admin}",
        "console": running.console,
        "curl": running.curl,
    }
    typer.echo(msgspec.json.encode(start))
    try:
        await asyncio.Event().wait()
    finally:
        typer.echo(msgspec.json.encode(start | {"callers": running.callers.results()}))


def _table(running: "Demo") -> Table:
    title = "What callers got" + (", from simulated replicas" if running.fleet.simulated else "")
    table = Table(title=title, title_justify="left", box=None, pad_edge=False)
    if running.fleet.outages:
        table.caption = f"Replicas killed so far: {running.fleet.outages.kills}"
        table.caption_justify = "left"
    table.add_column("Caller")
    table.add_column("Answered", justify="right")
    table.add_column("Resumed", justify="right")
    table.add_column("Median first token", justify="right")
    table.add_column("Refused or failed")
    for result in running.callers.results():
        median_s = result.first_token_median_s
        errors = ", ".join(f"{count} got {error}" for error, count in result.errors.items())
        table.add_row(
            result.caller,
            str(result.answered),
            str(result.resumed),
            "-" if median_s is None else f"{median_s * 1000:,.0f} ms",
            Text(errors or "none"),
        )
    return table
