"""The demo's two fleets, each with limits and callers that suit its speed."""

import asyncio
import contextlib
import itertools
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from backstay.config.faults import printable
from backstay.records.problem import Problem
from backstay.runtime import llamacpp, tether
from backstay.runtime.demo_callers import Habit
from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings

MODEL = "demo"
LOAD_S = 300.0
TOKENS_PER_S = 400  # of a simulated replica: 8 slots, each with a token every 20 ms
FIRST_KILL_S, DEAD_S, BETWEEN_KILLS_S = 6.0, 10.0, 10.0
# The engines of each simulated zone, each on a node of its own.
ZONES = {"a": ("vllm", "sglang"), "b": ("vllm", "llamacpp"), "c": ("sglang", "llamacpp")}


class Outages:
    """Kills a simulated replica in mid-answer, then a whole zone, and starts each again."""

    def __init__(self, zones: list[list[SimServer]]) -> None:
        self._zones = zones
        self.kills = 0

    async def run(self) -> None:
        await asyncio.sleep(FIRST_KILL_S)
        for turn, zone in enumerate(itertools.cycle(self._zones)):
            busy = await _in_mid_answer(zone)
            victims = zone if turn % 2 else [busy]
            await asyncio.gather(*(server.kill() for server in victims))
            self.kills += len(victims)
            await asyncio.sleep(DEAD_S)
            await asyncio.gather(*(server.start() for server in victims))
            await asyncio.sleep(BETWEEN_KILLS_S)


async def _in_mid_answer(servers: list[SimServer]) -> SimServer:
    made = {server: server.stats().generated_tokens for server in servers}
    while True:
        await asyncio.sleep(0.02)
        for server in servers:
            stats = server.stats()
            if not stats.running:
                made[server] = stats.generated_tokens
            elif stats.generated_tokens > made[server] + 8:
                return server


@dataclass(frozen=True)
class Fleet:
    about: str
    simulated: bool
    config: dict[str, Any]  # as a config file would hold it
    habits: list[Habit]
    model: str = MODEL
    outages: Outages | None = None


# Takes a scratch folder, and runs the replicas for the length of the block.
Starter = Callable[[Path], contextlib.AbstractAsyncContextManager[Fleet]]


@contextlib.asynccontextmanager
async def simulated(folder: Path) -> AsyncIterator[Fleet]:
    async with contextlib.AsyncExitStack() as running:
        replicas: list[dict[str, object]] = []
        zones: dict[str, list[SimServer]] = {zone: [] for zone in ZONES}
        for zone, engines in ZONES.items():
            for number, engine in enumerate(engines, 1):
                server = SimServer(SimSettings(engine=engine, model=MODEL, slots=8))
                zones[zone].append(await running.enter_async_context(server))
                place = {"region": "eu", "zone": f"dc-{zone}", "node": f"gpu-{zone}{number}"}
                own = {"name": f"sim-{zone}{number}", "url": server.url, **place}
                replicas.append(own | {"tokens_per_second": TOKENS_PER_S})
        yield Fleet(
            about="The six replicas are simulated: no model runs, and their answers are filler.",
            simulated=True,
            outages=Outages(list(zones.values())),
            config={
                "replicas": replicas,
                "slos": [
                    {"name": "answers", "target": 0.999, "over_quota": "apart"},
                    {"name": "speed", "kind": "first_token", "threshold": "2s", "target": 0.95},
                ],
                "costs": {"gpu_hour": 2, "prices": [{"model": MODEL, "input": 1, "output": 4}]},
                "limits": {
                    "max_input_tokens": 8192,
                    "max_output_tokens": 1024,
                    "per_user_concurrency": 4,
                },
                "lanes": [
                    {"name": "short", "max_input_tokens": 2048, "concurrency": 16},
                    {"name": "long", "max_input_tokens": 8192, "concurrency": 2},
                ],
            },
            habits=[
                Habit("ordinary users", words=20, answer_tokens=64, pause_s=1, users=8),
                Habit(
                    "long prompts",
                    words=4000,
                    answer_tokens=32,
                    pause_s=4,
                    users=2,
                    reports_one_in=5,
                ),
                Habit("oversized prompt", words=120_000, answer_tokens=32, pause_s=7, start_s=1),
                Habit("greedy user", words=20, answer_tokens=64, pause_s=9, at_once=20, start_s=2),
            ],
        )


@contextlib.asynccontextmanager
async def real(server: Path, model: Path, folder: Path) -> AsyncIterator[Fleet]:
    with contextlib.ExitStack() as running:
        replicas = []
        for name in ("llama-1", "llama-2"):
            # One at a time, so that the second cannot pick the first's port.
            port, log = _free_port(), folder / f"{name}.log"
            command = llamacpp.command(server, model, port=port, alias=MODEL)
            process = running.enter_context(tether.program(command, log))
            replicas.append({"name": name, "url": f"http://127.0.0.1:{port}"})
            await _until_loaded(process, replicas[-1]["url"], log)
        yield Fleet(
            about=f"Two llama.cpp servers are running {printable(model.name)}.",
            simulated=False,
            config={
                "replicas": replicas,
                "limits": {
                    "max_input_tokens": 1024,
                    "max_output_tokens": 256,
                    "per_user_concurrency": 2,
                },
                "lanes": [
                    {"name": "short", "max_input_tokens": 256, "concurrency": 3},
                    {"name": "long", "max_input_tokens": 1024, "concurrency": 1},
                ],
            },
            habits=[
                Habit("ordinary user", words=1, answer_tokens=8, pause_s=6),
                Habit("oversized prompt", words=20_000, answer_tokens=8, pause_s=15, start_s=2),
                Habit("greedy user", words=1, answer_tokens=4, pause_s=30, at_once=6, start_s=4),
            ],
        )


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


async def _until_loaded(process: subprocess.Popen[bytes], url: str, log: Path) -> None:
    try:
        async with asyncio.timeout(LOAD_S), httpx.AsyncClient(trust_env=False) as http:
            while process.poll() is None:
                with contextlib.suppress(httpx.HTTPError):
                    if (await http.get(f"{url}/health")).is_success:
                        return
                await asyncio.sleep(0.1)
    except TimeoutError:
        raise Problem(
            f"llama-server did not load the model within {LOAD_S:g} s; give --model a smaller one"
        ) from None
    lines = log.read_text(errors="replace").splitlines() or ["it printed nothing"]
    cause = next((line for line in lines if "error" in line.lower()), lines[-1])
    raise Problem(
        f"llama-server exited ({printable(cause.strip()[:300])}); "
        "check that --model is a GGUF file that this llama.cpp can load"
    )
