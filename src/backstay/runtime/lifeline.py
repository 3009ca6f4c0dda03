"""A child's end of its line to the supervisor: it brings orders, and ends when that dies."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future

import msgspec

from backstay.runtime.handoff import CONFIG, HURRY, Handoff, Started

ORPHAN_GRACE_S = 2.0

_Configs = Future[tuple[bytes, "_Configs"]]  # the next config, and those after it


class Lifeline:
    def __init__(self, fd: int) -> None:
        self._socket = adopt(fd)
        self._lines = self._socket.makefile("rb")
        try:
            self.handoff = msgspec.json.decode(self._lines.readline(), type=Handoff)
        except (OSError, msgspec.DecodeError):
            raise SystemExit(1) from None  # the supervisor has died already
        self._stop: Future[None] = Future()
        self._hurry: Future[None] = Future()
        self._configs: _Configs = Future()
        # A thread, so that an orphan exits even while it imports or while its loop is stuck.
        threading.Thread(
            target=self._listen, args=[self._configs], name="lifeline", daemon=True
        ).start()

    def report(self, problem: str = "") -> None:
        """Tell the supervisor that this child has started or taken a config, or why it cannot."""
        with contextlib.suppress(OSError):
            self._socket.sendall(msgspec.json.encode(Started(problem)) + b"\n")

    async def told_to_stop(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._stop))

    async def told_to_hurry(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._hurry))

    async def configs(self) -> AsyncIterator[bytes]:
        """Each new config, as JSON."""
        while True:
            config_json, self._configs = await asyncio.shield(asyncio.wrap_future(self._configs))
            yield config_json

    def _listen(self, configs: _Configs) -> None:
        with contextlib.suppress(OSError):
            for order in self._lines:
                if order.startswith(CONFIG):
                    later: _Configs = Future()
                    configs.set_result((order.removeprefix(CONFIG), later))
                    configs = later
                else:
                    self._obey(hurry=order == HURRY)
        self._obey(hurry=True)
        time.sleep(ORPHAN_GRACE_S)
        os._exit(1)

    def _obey(self, *, hurry: bool) -> None:
        for order in (self._stop, self._hurry) if hurry else (self._stop,):
            if not order.done():
                order.set_result(None)


def adopt(fd: int) -> socket.socket:
    """Take over a socket from the supervisor, and keep it from this process's own children."""
    os.set_inheritable(fd, False)
    return socket.socket(fileno=fd)
