"""Runs a simulated engine as a whole process."""

import asyncio
import signal
from collections.abc import Callable

import uvloop

from backstay.sim.server import SimServer


def run_until_signal(server: SimServer, on_start: Callable[[], None]) -> bool:
    """Serve until SIGTERM or SIGINT. False if the `crash` fault ended it first."""
    return uvloop.run(_serve(server, on_start))


async def _serve(server: SimServer, on_start: Callable[[], None]) -> bool:
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with server:
        on_start()
        ends = [asyncio.create_task(end) for end in (signalled.wait(), server.wait_stopped())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    return signalled.is_set()
