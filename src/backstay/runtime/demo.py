"""The demo: a fleet, the real supervisor in front of it and callers, all ended together."""

import asyncio
import contextlib
import json
import logging
import shlex
import shutil
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import httpx

from backstay.config.load import load_config
from backstay.config.values import Address
from backstay.records.problem import Problem
from backstay.runtime import ports, tether
from backstay.runtime.demo_callers import Callers
from backstay.runtime.demo_fleet import Fleet, Starter
from backstay.runtime.logs import logging_as
from backstay.runtime.supervisor import Supervisor
from backstay.storage.state import StateFolder

READY_S = 60.0


@dataclass(frozen=True)
class Demo:
    url: str
    admin: Address
    fleet: Fleet
    callers: Callers
    token: str  # the admin token, which ends with the demo

    @property
    def console(self) -> str:
        """A browser keeps the fragment to itself, so the token is in no request line."""
        return f"http://{self.admin}/#{urlencode({'token': self.token})}"

    @property
    def curl(self) -> str:
        body = {
            "model": self.fleet.model,
            "messages": [{"role": "user", "content": "Say hello."}],
            "max_tokens": 32,
        }
        url = f"{self.url}/v1/chat/completions"
        return shlex.join(
            ["curl", url, "-H", "content-type: application/json", "-d", json.dumps(body)]
        )

    @property
    def status_command(self) -> str:
        script = Path(sys.executable).with_name("backstay")
        if shutil.which("backstay"):
            program = ["backstay"]
        else:
            program = [str(script)] if script.exists() else [sys.executable, "-m", "backstay"]
        return shlex.join([*program, "status", "--admin", str(self.admin)])


def run(
    start_fleet: Starter,
    *,
    listen: str | None,
    admin: str | None,
    duration_s: float | None,
    watch: Callable[[Demo], Awaitable[None]],
) -> None:
    """Run until a signal or for `duration_s`. `watch` is cancelled when the demo ends."""

    async def main(folder: Path) -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Once only: a second cancellation would cut the tidying short.
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: task.cancelling() or task.cancel()
            )
        async with start_fleet(folder) as fleet, _serving(fleet, folder, listen, admin) as demo:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(duration_s):
                    outages = [fleet.outages.run()] if fleet.outages else []
                    await asyncio.gather(watch(demo), demo.callers.run(), *outages)

    with (
        tether.folder("backstay-demo-") as folder,
        logging_as("demo", logging.ERROR),
        contextlib.suppress(asyncio.CancelledError),
    ):
        asyncio.run(main(folder))


@contextlib.asynccontextmanager
async def _serving(
    fleet: Fleet, folder: Path, listen: str | None, admin: str | None
) -> AsyncIterator[Demo]:
    path = folder / "demo.yaml"
    path.write_text(json.dumps(fleet.config | {"shutdown_grace": "1s"}))
    config = load_config(path, listen=listen, admin=admin, state=folder / "state")
    with (
        listen_or_move(config.listen, "--listen", chosen=listen is not None) as listener,
        listen_or_move(config.admin.listen, "--admin", chosen=admin is not None) as admin_listener,
    ):
        supervisor = Supervisor(config, listener, admin_listener)
        url = f"http://{ports.reachable(supervisor.config.listen)}"
        serving = asyncio.create_task(supervisor.run(lambda _: None))
        ready = asyncio.create_task(_until_ready(url))
        try:
            done, _ = await asyncio.wait([serving, ready], return_when=asyncio.FIRST_COMPLETED)
            await done.pop()
            callers = Callers(url, fleet.model, fleet.habits)
            token = StateFolder(config.state).admin_token()
            yield Demo(url, ports.reachable(supervisor.config.admin.listen), fleet, callers, token)
        finally:
            ready.cancel()
            supervisor.stop()
            await serving


def listen_or_move(address: Address, flag: str, *, chosen: bool) -> socket.socket:
    try:
        return ports.listen(address, flag)
    except Problem:
        if chosen:
            raise
        return ports.listen(Address(address.host, 0), flag)


async def _until_ready(url: str) -> None:
    try:
        async with asyncio.timeout(READY_S), httpx.AsyncClient(trust_env=False) as http:
            while True:
                with contextlib.suppress(httpx.HTTPError):
                    if (await http.get(f"{url}/readyz")).is_success:
                        return
                await asyncio.sleep(0.1)
    except TimeoutError:
        raise Problem(f"the demo's gateway was not ready within {READY_S:g} s") from None
