"""The loads, and how each is turned into one figure."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

from benchmarks.cost import processes
from benchmarks.cost.caller import Caller
from benchmarks.cost.measurement import Measurement
from benchmarks.cost.pacer import Pacer
from benchmarks.cost.startup import Target
from benchmarks.cost.verify import BadReply, PlainCheck, StreamCheck
from benchmarks.cost.workload import Chat

OPEN_TIMEOUT_S = 60
DRAIN_TIMEOUT_S = 30
# Streams without a first token yet. This is within every gateway's default queue.
OPENING_AT_ONCE = 100
_tickets = itertools.count(1)


class _Window:
    """The CPU time spent from its creation until `close`."""

    def __init__(self, target: Target, result: Measurement) -> None:
        self._rows, self._result = target.rows, result
        self._cpu_s = result.read(target.rows, processes.cpu_s)
        self._own_s, self._start_s = time.process_time(), time.monotonic()

    def close(self, served: int, due_per_s: float) -> None:
        result, elapsed_s = self._result, time.monotonic() - self._start_s
        result.load_core_share = (time.process_time() - self._own_s) / elapsed_s
        result.served_share = served / (due_per_s * elapsed_s)
        cpu_s = result.read(self._rows, processes.cpu_s)
        if served:
            result.values = {row: (cpu_s[row] - self._cpu_s[row]) / served * 1e6 for row in cpu_s}
        else:
            result.fail("nothing was served in the window")


async def _until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline_s:
        await asyncio.sleep(0.02)


async def _cancel(tasks: Iterable[asyncio.Task[None]]) -> None:
    running = [task for task in tasks if task.cancel()]
    if running:
        await asyncio.wait(running)


async def _drain(tasks: list[asyncio.Task[None]], timeout_s: float, result: Measurement) -> None:
    try:
        done, late = await asyncio.wait(tasks, timeout=timeout_s)
    finally:
        await _cancel(tasks)
    for task in done:
        task.result()
    if late:
        result.fail(f"{len(late)} replies had not ended after {timeout_s:.0f} s", len(late))


@dataclass(frozen=True)
class Requests:
    """Plain chat requests on keep-alive connections, each connection on a fixed timetable."""

    title: str
    size_bytes: int
    per_second: int
    connections: int = 32
    warm_up_s: float = 1.5

    async def measure(self, target: Target, pacer: Pacer, window_s: float) -> Measurement:
        result = Measurement()
        chat = Chat(target.port, target.key, self.size_bytes, stream=False)
        callers = [Caller(target.port) for _ in range(self.connections)]
        try:
            await self._send(callers, chat, self.warm_up_s, result)
            # Nothing is in flight at either end of the window, so the count is exact.
            window = _Window(target, result)
            window.close(await self._send(callers, chat, window_s, result), self.per_second)
        finally:
            for caller in callers:
                caller.close()
        return result

    async def _send(
        self, callers: list[Caller], chat: Chat, duration_s: float, result: Measurement
    ) -> int:
        period_s, start_s, served = self.connections / self.per_second, time.monotonic(), 0

        async def keep_calling(caller: Caller, due_s: float) -> None:
            nonlocal served
            while max(due_s, now_s := time.monotonic()) < start_s + duration_s:
                await asyncio.sleep(due_s - now_s)
                ticket = next(_tickets)
                try:
                    await caller.call(chat.request(ticket), PlainCheck(ticket, chat.prompt_tokens))
                    served += 1
                except BadReply as bad:
                    result.fail(str(bad))
                due_s += period_s

        tasks = [
            asyncio.create_task(keep_calling(caller, start_s + index / self.per_second))
            for index, caller in enumerate(callers)
        ]
        await _drain(tasks, duration_s + DRAIN_TIMEOUT_S, result)
        return served


@dataclass(frozen=True)
class Streams:
    """Streams that all stay open through the window, and then finish and are verified."""

    title: str
    count: int
    gap_ms: int
    memory: bool = False
    """Report resident memory, in place of CPU per event."""
    warm_up_s: float = 0.5

    async def measure(self, target: Target, pacer: Pacer, window_s: float) -> Measurement:
        result = Measurement()
        tasks: list[asyncio.Task[None]] = []
        pacing = asyncio.create_task(pacer.run(self.gap_ms))
        try:
            await asyncio.sleep(0)
            await self._open(target, pacer, tasks, result)
            await asyncio.sleep(self.warm_up_s)
            await self._watch(target, pacer, window_s, result)
            pacer.finishing = True
            await _drain(tasks, DRAIN_TIMEOUT_S, result)
            # One more turn, so that replicas let go of the streams that were cut.
            await asyncio.sleep(self.gap_ms / 1000)
        finally:
            await _cancel([*tasks, pacing])
        return result

    async def _open(
        self, target: Target, pacer: Pacer, tasks: list[asyncio.Task[None]], result: Measurement
    ) -> None:
        chat = Chat(target.port, target.key, 1024, stream=True)

        async def stream(ticket: int) -> None:
            check = StreamCheck(ticket, chat.prompt_tokens, pacer.tokens_read)
            with closing(Caller(target.port)) as caller:
                try:
                    await caller.call(chat.request(ticket), check)
                    if not pacer.finishing:
                        result.fail("a stream finished before its replica was told to")
                except BadReply as bad:
                    result.fail(str(bad))

        def open_more() -> bool:
            while len(tasks) < min(self.count, len(pacer.tokens_read) + OPENING_AT_ONCE):
                tasks.append(asyncio.create_task(stream(next(_tickets))))
            return len(pacer.tokens_read) == self.count or result.errors > 0

        await _until(open_more, OPEN_TIMEOUT_S)
        pacer.opening = False

    async def _watch(
        self, target: Target, pacer: Pacer, window_s: float, result: Measurement
    ) -> None:
        first_rss = result.read(target.rows, processes.rss_bytes)
        window = _Window(target, result)
        before = dict(pacer.tokens_read)

        def flowing() -> int:
            return sum(pacer.tokens_read[ticket] > count for ticket, count in before.items())

        await asyncio.sleep(window_s / 2 if self.memory else window_s)
        await _until(lambda: flowing() == len(before) or result.errors > 0, DRAIN_TIMEOUT_S)
        events = sum(pacer.tokens_read.values()) - sum(before.values())
        window.close(events, self.count * 1000 / self.gap_ms)
        if flowing() < self.count:
            reason = f"only {flowing()} of {self.count} streams were receiving tokens"
            result.fail(reason, self.count - flowing())
        if self.memory:
            rss = result.read(target.rows, processes.rss_bytes)
            result.values = {row: max(rss[row], first_rss[row]) / 1e6 for row in rss}


SCENARIOS: dict[str, Requests | Streams] = {
    "1kb": Requests("µs per 1 KB request", size_bytes=1024, per_second=1000),
    "busy": Requests("µs per 1 KB request, 3,000 a second", 1024, per_second=3000, connections=128),
    "32kb": Requests("µs per 32 KB request", size_bytes=32 * 1024, per_second=1000, warm_up_s=1),
    "events": Streams("µs per streamed event, 200 streams", count=200, gap_ms=25),
    "memory": Streams("MB with 1,000 streams", count=1000, gap_ms=100, memory=True),
}
