"""Decides when each stream gets its next token, with the streams' phases spread evenly."""

import asyncio
import time
from collections.abc import Callable

# A replica pauses a stream that is this far ahead of its caller. Otherwise a slow gateway
# would pile up a backlog in its sockets that takes minutes to drain and verify.
MAX_UNREAD_TOKENS = 4
# The gap until every stream is open. At full pace, a slow gateway never gets to open them all.
OPENING_GAP_S = 2


class Pacer:
    def __init__(self) -> None:
        self.opening = self.finishing = False
        self.tokens_read: dict[int, int] = {}
        """By ticket. Callers write it, and replicas read it."""
        self._slots: list[list[Callable[[], bool]]] = [[]]
        self._joined = 0

    def join(self, step: Callable[[], bool]) -> None:
        """Call `step` once in every gap, until it returns False."""
        self._slots[self._joined % len(self._slots)].append(step)
        self._joined += 1

    async def run(self, gap_ms: int) -> None:
        """Turn a wheel of one slot per millisecond, until cancelled."""
        self.opening, self.finishing = True, False
        self.tokens_read.clear()
        self._slots = [[] for _ in range(gap_ms)]
        done_ms = time.monotonic_ns() // 10**6
        while True:
            await asyncio.sleep(0.001)
            now_ms = time.monotonic_ns() // 10**6
            # After a pause, make up one turn at most: a burst would be cheap to relay.
            for tick_ms in range(max(done_ms, now_ms - gap_ms), now_ms):
                slot = self._slots[tick_ms % gap_ms]
                slot[:] = [step for step in slot if step()]
            done_ms = now_ms
