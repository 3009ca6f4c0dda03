"""The supervisor's part in a reload: one at a time, whether SIGHUP or the admin port asks."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable

import msgspec

from backstay.config.changes import changes, refuse_fixed
from backstay.config.schema import Config
from backstay.config.warnings import weak_settings
from backstay.records.event import Event, one_line
from backstay.records.problem import Problem
from backstay.records.reload import Reloaded
from backstay.runtime import link

RELOAD_S = 30.0  # how long the admin port waits for the outcome

_log = logging.getLogger("backstay.serve")


class Reloader:
    def __init__(self, config: Config, load: Callable[[], Config] | None) -> None:
        """`config` is as `load` gave it, before any port 0 became a real one."""
        self._config = config
        self._load = load
        self._wanted = asyncio.Event()
        self._next: asyncio.Future[Reloaded] | None = None

    def want(self) -> asyncio.Future[Reloaded]:
        """The outcome of a reload that reads the file after this call."""
        self._next = self._next or asyncio.get_running_loop().create_future()
        self._wanted.set()
        return self._next

    async def answer(self, end: socket.socket) -> None:
        async def reply(_: bytes) -> bytes:
            async with asyncio.timeout(RELOAD_S):
                return msgspec.json.encode(await asyncio.shield(self.want()))

        await link.take_calls(end, reply)

    async def run(
        self, apply: Callable[[Config], Awaitable[None]], to_gateway: socket.socket
    ) -> None:
        """`apply` raises a Problem if it has changed nothing."""
        while True:
            await self._wanted.wait()
            outcome, self._next = self.want(), None
            self._wanted.clear()
            try:
                outcome.set_result(await self._reload(apply))
            except Problem as problem:
                for line in str(problem).split("\n"):
                    _log.warning("not reloaded: %s", line)
                outcome.set_result(Reloaded(problem=str(problem)))
            except Exception:
                _log.exception("could not reload")
                outcome.set_result(Reloaded(problem="a fault in Backstay; see serve's log"))
            if refusal := outcome.result().problem:
                text = one_line(f"a reload was refused, and the old config is in use: {refusal}")
                await link.tell(to_gateway, Event(time.time(), "reload", "", text, "warning"))

    async def _reload(self, apply: Callable[[Config], Awaitable[None]]) -> Reloaded:
        if self._load is None:
            raise Problem("there is no config file to read again; start serve with --config FILE")
        config = await asyncio.to_thread(self._load)
        refuse_fixed(self._config, config)
        await apply(config)
        reloaded = Reloaded(changes(self._config, config), weak_settings(config))
        self._config = config
        _log.info("reloaded: %s", ", ".join(reloaded.changes) or "no key has changed")
        return reloaded


async def ask(end: socket.socket) -> Reloaded | None:
    """The control process's side. `None` if no outcome comes in time."""
    try:
        return msgspec.json.decode(await link.call(end, b"", RELOAD_S), type=Reloaded)
    except msgspec.DecodeError:
        return None
