"""Fair turns at scarce work, so that one caller's long prompts cannot hold up another's."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from time import monotonic

from backstay.policy.fair_queue import FairQueue
from backstay.policy.ticket import Ticket


class Turns:
    """Each waiter is an open request, so connections and deadlines bound the queue."""

    def __init__(self, at_once: int, ageing_s: float) -> None:
        self._free = at_once
        self._queue = FairQueue(ageing_s)

    def reconfigure(self, ageing_s: float, priorities: Mapping[str, int]) -> None:
        self._queue.reconfigure(ageing_s, priorities)

    @asynccontextmanager
    async def take(self, request: Ticket, cost: int) -> AsyncIterator[None]:
        granted = asyncio.Event()
        ticket = Ticket(request.caller, request.priority, owner=granted, tokens=cost)
        self._queue.push(ticket, monotonic())
        try:
            self._grant()
            await granted.wait()
            yield
        finally:
            if not self._queue.remove(ticket):
                self._free += 1
                self._grant()

    def _grant(self) -> None:
        while self._free and (ticket := self._queue.head((), monotonic())):
            self._queue.serve(ticket)
            self._free -= 1
            ticket.owner.set()
