"""One life of a simulated engine: its scheduler run on the loop's clock, and its counters."""

import asyncio
import time
from collections.abc import Callable

import msgspec

from backstay.sim.faults import Fault
from backstay.sim.kv import BLOCK_TOKENS
from backstay.sim.scheduler import Scheduler, Sequence, Step
from backstay.sim.settings import SimSettings


class SimStats(msgspec.Struct, frozen=True, kw_only=True):
    requests: int
    tokenize_calls: int
    running: int
    waiting: int
    peak_running: int
    peak_waiting: int
    completed: int
    cancelled: int
    kv_tokens_used: int
    peak_kv_tokens_used: int
    preemptions: int
    prefix_hit_tokens: int
    prompt_tokens: int
    generated_tokens: int


class Engine:
    def __init__(self, settings: SimSettings) -> None:
        self.settings = settings
        self.scheduler = Scheduler(settings)
        self.adapters = {name: f"adapters/{name}" for name in settings.adapters}
        self.fault = Fault()
        self.started_at = time.time()
        self.requests = self.tokenize_calls = self.completed = self.cancelled = 0
        self.generated_tokens = self.steps = 0
        self._on_token: dict[Sequence, Callable[[], None]] = {}
        self._timer: asyncio.Handle | None = None
        self._due = 0.0

    def submit(self, sequence: Sequence, on_token: Callable[[], None]) -> None:
        """`on_token` is called whenever the sequence is owed a token, until it is withdrawn."""
        self._on_token[sequence] = on_token
        self.scheduler.add(sequence)
        self.wake()

    def withdraw(self, sequence: Sequence) -> None:
        if self._on_token.pop(sequence, None):
            self.scheduler.remove(sequence)
            self.wake()

    def set_fault(self, fault: Fault) -> None:
        self.fault = fault
        # The step under way was timed for the fault before, so it starts again.
        self._drop_step()
        self.wake()

    def wake(self) -> None:
        """Start stepping if there is work. An engine with none holds no timer."""
        if not self._on_token:
            self._drop_step()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_soon(self._begin_step)
            self._due = asyncio.get_running_loop().time()

    def stats(self) -> SimStats:
        scheduler = self.scheduler
        return SimStats(
            requests=self.requests,
            tokenize_calls=self.tokenize_calls,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            peak_running=scheduler.peak_running,
            peak_waiting=scheduler.peak_waiting,
            completed=self.completed,
            cancelled=self.cancelled,
            kv_tokens_used=scheduler.kv.used_blocks * BLOCK_TOKENS,
            peak_kv_tokens_used=scheduler.peak_blocks * BLOCK_TOKENS,
            preemptions=scheduler.preemptions,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            prompt_tokens=scheduler.prompt_tokens,
            generated_tokens=self.generated_tokens,
        )

    def _drop_step(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _begin_step(self) -> None:
        self._drop_step()
        step = None if self.fault.name in ("hang", "livelock") else self.scheduler.plan()
        if step is None:
            return
        loop = asyncio.get_running_loop()
        duration_s = step.duration_s * (self.fault.factor if self.fault.name == "slow" else 1)
        # Timed from the last deadline, so that a late timer does not slow the token rate.
        self._due = max(self._due + duration_s, loop.time())
        if duration_s:
            self._timer = loop.call_at(self._due, self._end_step, step)
        else:
            self._timer = loop.call_soon(self._end_step, step)

    def _end_step(self, step: Step) -> None:
        self.steps += 1
        try:
            for sequence in self.scheduler.finish(step):
                if on_token := self._on_token.get(sequence):
                    on_token()
        finally:
            self._begin_step()
