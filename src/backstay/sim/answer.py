"""A request in flight: it sends each step's tokens, and is where mid-answer faults strike."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from backstay.sim.apis.shape import Shape, error_reply
from backstay.sim.choice import Choice, Delta
from backstay.sim.connection import Connection, json_reply
from backstay.sim.engine import Engine
from backstay.sim.faults import MID_ANSWER, Fault
from backstay.sim.language import Kind
from backstay.sim.refusal import Refusal


class Answer:
    def __init__(
        self,
        engine: Engine,
        connection: Connection,
        path: str,
        shape: Shape,
        on_end: Callable[[], object],
    ) -> None:
        self._engine, self._connection, self._path, self._shape = engine, connection, path, shape
        self._on_end = on_end
        self._job = shape.job
        self._streams = bool(shape.job.body.stream)
        self._unfinished = len(shape.job.choices)
        self._tokens = 0
        self._has_begun = False
        self._spared_by: Fault | None = None
        self._delay: asyncio.Handle | None = None

    def start(self) -> None:
        engine, job = self._engine, self._job
        if engine.fault.strikes("queue_full") or not engine.scheduler.has_room(len(job.choices)):
            self._fail(Refusal(503, job.dialect.queue_full), in_stream=job.dialect.refuses_late)
            return
        if self._streams and job.dialect.sends_head_early:
            self._begin()
        if engine.fault.strikes("slow_first_token"):
            self._pause(True)
            loop = asyncio.get_running_loop()
            self._delay = loop.call_later(engine.fault.delay_s, self._pause, False)
        for choice in job.choices:
            engine.submit(choice.sequence, partial(self._step, choice))

    def cancel(self) -> None:
        """The caller has gone."""
        self._engine.cancelled += 1
        self.release()

    def abort(self) -> None:
        """End as the engine does when it shuts down."""
        if not self._job.dialect.aborts:
            self._cut(done=False)
            return
        events = self._opening()
        for choice in self._job.choices:
            if choice.finish_reason is None:
                choice.finish_reason = "abort"
                if self._streams:
                    events += self._shape.event(choice, Delta(Kind.CONTENT, "", None))
        self._end(events + self._shape.closing() if self._streams else b"")

    def release(self) -> None:
        """Free all that the request holds. Every way of ending comes through here."""
        if self._delay is not None:
            self._delay.cancel()
        for choice in reversed(self._job.choices):
            self._engine.withdraw(choice.sequence)
        self._on_end()

    def _pause(self, paused: bool) -> None:
        for choice in self._job.choices:
            choice.sequence.paused = paused
        self._engine.wake()

    def _step(self, choice: Choice) -> None:
        engine, fault = self._engine, self._engine.fault
        if fault.name in MID_ANSWER and self._is_struck(fault):
            self._break(fault)
            return
        drift = engine.settings.logprob_drift if len(engine.scheduler.running) > 1 else 0
        try:
            delta = choice.advance(fault.name, drift)
        except Refusal as refusal:
            self._fail(refusal, in_stream=True)
            return
        self._tokens += 1
        engine.generated_tokens += 1
        events = self._opening()
        if self._streams:
            events += self._shape.event(choice, delta)
        if choice.finish_reason:
            engine.withdraw(choice.sequence)
            self._unfinished -= 1
        if not self._unfinished:
            engine.completed += 1
            self._end(events + self._shape.closing() if self._streams else b"")
        else:
            self._connection.send(events)

    def _is_struck(self, fault: Fault) -> bool:
        if self._tokens < fault.after_tokens or self._spared_by is fault:
            return False
        self._spared_by = fault
        return fault.strikes(fault.name)

    def _break(self, fault: Fault) -> None:
        if fault.name == "reset":
            self.release()
            self._connection.reset()
        elif fault.name == "cut":
            self._cut(done=fault.done)
        elif fault.name == "abort":
            self.abort()
        else:
            self._fail(Refusal(fault.status, "The engine failed mid-answer."), in_stream=True)

    def _cut(self, *, done: bool) -> None:
        self._end(self._opening() + (self._shape.terminator() if done else b""))

    def _fail(self, refusal: Refusal, *, in_stream: bool) -> None:
        if self._streams and in_stream:
            self._end(self._shape.error(refusal))
        else:
            self.release()
            self._connection.reply(error_reply(self._job.dialect, self._path, refusal))

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._connection.begin_stream()

    def _opening(self) -> bytes:
        """The events that come with the first token, once."""
        if self._job.first_token_at is not None:
            return b""
        self._job.first_token_at = time.time()
        if not self._streams:
            return b""
        self._begin()
        return self._shape.opening()

    def _end(self, events: bytes) -> None:
        self.release()
        if self._streams:
            self._begin()
            self._connection.end_stream(events)
            return
        try:
            reply = json_reply(self._shape.whole())
        except Refusal as refusal:
            reply = error_reply(self._job.dialect, self._path, refusal)
        self._connection.reply(reply)
