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
FIRST_KILL_S, DEAD_S, BETWEEN_KILLS_S = 2.0, 3.0, 10.0


class Outages:
    """Kills one simulated replica after another in mid-answer, and starts each again."""

    def __init__(self, servers: list[SimServer]) -> None:
        self._servers = servers
        self.kills = 0

    async def run(self) -> None:
        await asyncio.sleep(FIRST_KILL_S)
        for server in itertools.cycle(self._servers):
            made = server.stats().generated_tokens
            while not (server.stats().running and server.stats().generated_tokens > made + 8):
                await asyncio.sleep(0.02)
            await server.kill()
            self.kills += 1
            await asyncio.sleep(DEAD_S)
            await server.start()
            await asyncio.sleep(BETWEEN_KILLS_S)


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
        replicas, servers = [], []
        for engine in ("vllm", "sglang", "llamacpp"):
            server = SimServer(SimSettings(engine=engine, model=MODEL, slots=8))
            servers.append(await running.enter_async_context(server))
            replicas.append({"name": f"sim-{engine}", "url": server.url})
        yield Fleet(
            about="The three replicas are simulated: no model runs, and their answers are filler.",
            simulated=True,
            outages=Outages(servers),
            config={
                "replicas": replicas,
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
                Habit("ordinary users", words=20, answer_tokens=32, pause_s=1, users=4),
                Habit("long prompts", words=4000, answer_tokens=32, pause_s=4, users=2),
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
