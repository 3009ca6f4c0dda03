"""Runs every gateway in turn against the same replicas, in an order that rotates."""

import asyncio
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.cost.measurement import Measurement
from benchmarks.cost.pacer import Pacer
from benchmarks.cost.replica import Replica
from benchmarks.cost.scenarios import SCENARIOS
from benchmarks.cost.startup import NotStarted, started

REPLICAS = 3
Run = dict[str, dict[str, Measurement]]
"""By gateway, in the order that they ran, and then by scenario."""


def rotated(names: list[str], run: int) -> list[str]:
    return names[run % len(names) :] + names[: run % len(names)]


def _show(run: int, runs: int, name: str, scenario: str, result: Measurement) -> None:
    figures = " / ".join(f"{value:.1f}" for value in result.values.values())
    said = f"failed: {result.faults[0]}" if result.errors else figures
    behind = f", at {result.served_share:.0%} of the load" if result.behind else ""
    print(f"run {run + 1}/{runs}  {name:18} {scenario:6} {said}{behind}", file=sys.stderr)


async def run_all(
    programs: dict[str, Path], scenarios: list[str], runs: int, window_s: float, core: int | None
) -> list[Run]:
    loop, this = asyncio.get_running_loop(), asyncio.current_task()
    assert this
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, this.cancel)
    pacer = Pacer()
    results: list[Run] = [{} for _ in range(runs)]
    with ExitStack() as stack:
        servers = [
            stack.enter_context(closing(await Replica(pacer).listen())) for _ in range(REPLICAS)
        ]
        urls = [f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
        for run in range(runs):
            for name in rotated(list(programs), run):
                found = results[run][name] = {}
                try:
                    async with started(name, programs[name], urls, core) as target:
                        for key in scenarios:
                            found[key] = await SCENARIOS[key].measure(target, pacer, window_s)
                            _show(run, runs, name, key, found[key])
                except NotStarted as error:
                    failure = Measurement(errors=1, faults=[f"it did not start: {error}"])
                    found |= dict.fromkeys(scenarios, failure)
                    _show(run, runs, name, "", failure)
    return results
