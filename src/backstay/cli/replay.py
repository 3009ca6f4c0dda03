"""`backstay replay`: send a recorded workload to an endpoint."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from backstay.sim.replay import ReplaySettings
    from backstay.sim.replay_tally import ReplayReport, Tally
    from backstay.sim.traces import Trace, TraceSummary

EXAMPLE = "Example: backstay replay examples/trace.csv --speed 2 --users 8"

_T = TypeVar("_T")
_PERCENTILES = ("p50", "p90", "p99", "max")


def _count(text: str, most: int | None = None) -> Any:
    return typer.Option(min=1, max=most, metavar="N", help=text)


def replay(
    trace: Annotated[
        Path,
        typer.Argument(readable=False, help="An Azure or Mooncake trace, or - for standard input."),
    ],
    url: Annotated[str, typer.Option(help="The gateway or engine.")] = "http://127.0.0.1:8080",
    model: Annotated[str | None, typer.Option(help="By default the first in /v1/models.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="BACKSTAY_API_KEY", help="Sent as a bearer token.")
    ] = None,
    speed: Annotated[float, typer.Option(help="2 sends the trace in half its time.")] = 1,
    limit: Annotated[int | None, _count("Read only the first N requests.")] = None,
    duration: Annotated[
        str | None, typer.Option(help="Stop sending after this long, such as 5m.")
    ] = None,
    max_in_flight: Annotated[int, _count("Requests open at once; more wait.", 10_000)] = 512,
    timeout: Annotated[str, typer.Option(help="The time allowed for one whole answer.")] = "10m",
    users: Annotated[int | None, _count("Spread the requests over N users.")] = None,
    max_input_tokens: Annotated[int | None, _count("Cut longer prompts to this.")] = None,
    max_output_tokens: Annotated[int | None, _count("Cut longer answers to this.")] = None,
    ignore_eos: Annotated[
        bool, typer.Option(help="Ask the engine to write each answer to its recorded length.")
    ] = True,
    seed: Annotated[
        int | None, typer.Option(help="Send the same text as another run with this seed.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Summarise the trace and send nothing.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Send a recorded workload to an endpoint at its recorded times, and report what came back."""
    import asyncio

    import msgspec

    from backstay.config.values import parse_duration, parse_url
    from backstay.records.problem import Problem
    from backstay.sim.replay import ReplaySettings
    from backstay.sim.replay_tally import Tally
    from backstay.sim.traces import Trace, read_trace, summarise

    def flag(name: str, parse: Callable[[str], _T], text: str) -> _T:
        try:
            return parse(text)
        except ValueError as error:
            mend = str(error).replace("set api_key", "pass --api-key")
            raise Problem(f"{name}: this value cannot be used; {mend}") from None

    if not 1e-6 <= speed <= 1e9:
        raise Problem("--speed: this is out of range; write a positive number, such as 0.5 or 10")
    if api_key and not (api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise Problem("--api-key: a key is ASCII with no spaces; check how it was pasted")
    if model and not model.isprintable():
        raise Problem("--model: the name is not printable text; check how it was pasted")
    settings = ReplaySettings(
        url=flag("--url", parse_url, url),
        model=model,
        api_key=api_key,
        speed=speed,
        duration_s=None if duration is None else flag("--duration", parse_duration, duration),
        max_in_flight=max_in_flight,
        timeout_s=flag("--timeout", parse_duration, timeout),
        users=users or 0,
        ignore_eos=ignore_eos,
        seed=seed,
    )
    with Console(stderr=True).status("Reading the trace"):
        recorded = read_trace(trace, limit=limit)
        requests = [
            request.capped(max_input_tokens, max_output_tokens)
            for request in recorded.requests
            if settings.duration_s is None or request.time_s / speed < settings.duration_s
        ]
        chosen = Trace(recorded.format, requests)
        summary = summarise(chosen)
    result = {"trace": msgspec.to_builtins(summary)}
    tally, interrupted = Tally(), False
    if not dry_run:
        try:
            asyncio.run(_send(chosen, settings, tally))
        except KeyboardInterrupt:
            interrupted = True
        result |= msgspec.to_builtins(tally.report()) | {"interrupted": interrupted}
    if as_json:
        typer.echo(json.dumps(result, indent=2))
    else:
        _print_trace(summary, speed)
        if not dry_run:
            _print_report(tally.report(), summary.requests)
    if not dry_run and (interrupted or not tally.completed):
        raise typer.Exit(130 if interrupted else 1)


async def _send(trace: "Trace", settings: "ReplaySettings", tally: "Tally") -> None:
    import asyncio
    import dataclasses

    from rich.progress import Progress

    from backstay.sim.replay import choose_model, replay

    settings = dataclasses.replace(settings, model=await choose_model(settings))
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=len(trace.requests))

        async def show() -> None:
            while True:
                failed = tally.refused.total() + tally.broken.total()
                text = f"{tally.completed} completed, {failed} failed, {tally.in_flight} open"
                progress.update(bar, description=text, completed=tally.sent - tally.in_flight)
                await asyncio.sleep(0.2)

        showing = asyncio.create_task(show())
        try:
            await replay(trace.requests, settings, tally)
        finally:
            showing.cancel()


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    table = Table(*header, box=None, pad_edge=False, show_header=bool(header))
    for row in rows:
        table.add_row(*map(Text, row))
    for column in table.columns[1:] if header else ():
        column.justify = "right"
    Console().print(table)


def _print_trace(summary: "TraceSummary", speed: float) -> None:
    span = f"{summary.requests:,} requests in {summary.duration_s:,.1f} s"
    if speed != 1:
        span += f" ({summary.duration_s / speed:,.1f} s at this speed)"
    typer.echo(f"{summary.format.title()} trace: {span}")
    typer.echo(f"{summary.reusable_share:.1%} of prompt tokens repeat an earlier prefix\n")
    keys = ["total", *_PERCENTILES]
    sizes = {"prompt": summary.input_tokens, "answer": summary.output_tokens}
    rows = [[name, *(f"{getattr(size, key):,}" for key in keys)] for name, size in sizes.items()]
    _print_table(["tokens", *keys], rows)


def _print_report(report: "ReplayReport", planned: int) -> None:
    def shown(value: float | None, form: str, scale: int = 1) -> str:
        return "unknown" if value is None else format(value * scale, form)

    def broken_down(total: int, parts: dict[str, int]) -> str:
        detail = ", ".join(f"{code}: {count:,}" for code, count in parts.items())
        return f"{total:,} ({detail})" if parts else "0"

    counts = [
        ["sent", f"{report.sent:,} of {planned:,} in {report.elapsed_s:,.1f} s"],
        ["completed", f"{report.completed:,}"],
        ["refused", broken_down(report.refused, report.refused_by_code)],
        ["broken", broken_down(report.broken, report.broken_by_cause)],
        *([["cancelled", f"{report.cancelled:,}"]] if report.cancelled else []),
        ["prompt tokens", shown(report.input_tokens, ",")],
        ["answer tokens", shown(report.output_tokens, ",")],
        ["cached share", shown(report.cached_share, ".1%")],
    ]
    times = {
        "first token": report.first_token_s,
        "token gap": report.token_gap_s,
        "whole answer": report.total_s,
        "sender's lag": report.sender_lag_s,
    }
    rows = [
        [name, *(shown(getattr(spread, key), ",.1f", 1000) for key in _PERCENTILES)]
        for name, spread in times.items()
    ]
    typer.echo()
    _print_table([], counts)
    typer.echo()
    _print_table(["milliseconds", *_PERCENTILES], rows)
    if (report.sender_lag_s.max or 0) > 1:
        typer.echo(
            "\nThe sender fell behind, so the load was lighter than the trace's; "
            "raise --max-in-flight or lower --speed."
        )
