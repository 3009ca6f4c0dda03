"""One caller's connection: its calls are answered in order, and every wait on it has a bound.

This is `asyncio.Protocol` rather than a web framework because of what a request costs there
(benchmarks/cost). It makes no decision about a request.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Protocol, cast

from backstay.config.schema import Limits
from backstay.gateway.call import BodyBudget, Call
from backstay.gateway.inbound import CallReader, body_too_large
from backstay.wire import http
from backstay.wire.refusal import Refusal, invalid

MAX_PIPELINED = 16
SLOWEST_UPLOAD_BYTES_PER_S = 1024


class Service(Protocol):
    def screen(self, call: Call) -> None:
        """Look at a call's head, before its body is read. Raises Refusal."""

    def serve(self, caller: "Caller", call: Call) -> None:
        """Answer, now or later, with `reply` or with `begin`, `write` and `end`."""


class Listener(Protocol):
    """Whoever is answering, while that takes time."""

    def caller_left(self) -> None: ...

    def caller_paused(self, paused: bool) -> None: ...


class Callers:
    """All open connections, and what they share."""

    def __init__(self, service: Service, limits: Limits, tenants: int) -> None:
        self.service = service
        self.limits = limits
        self.budget = BodyBudget(limits.body_memory, limits.max_body_size, shared=tenants > 1)
        self.open: set[Caller] = set()
        self.draining = False

    def reconfigure(self, service: Service, limits: Limits, tenants: int) -> None:
        self.service, self.limits = service, limits
        self.budget.resize(limits.body_memory, limits.max_body_size, shared=tenants > 1)
        for caller in self.open:
            caller.reconfigure(limits.max_body_size)

    def accept(self) -> "Caller":
        return Caller(self)


class Caller(asyncio.Protocol):
    __slots__ = (
        *("_call", "_callers", "_closing", "_deadline_s", "_pending", "_reader", "_stuck"),
        *("_transport", "_used", "listener", "paused"),
    )
    _transport: asyncio.Transport

    def __init__(self, callers: Callers) -> None:
        self._callers = callers
        self._reader = CallReader(
            callers.budget, callers.limits.max_body_size, self._on_head, self._on_call
        )
        self._pending: deque[Call] = deque()
        self._call: Call | None = None  # the one being answered
        self._deadline_s = math.inf  # for an upload, an idle spell or a close
        self._stuck: tuple[int, float] | None = None  # unsent bytes, and since when
        self._closing = self._used = False
        self.listener: Listener | None = None
        self.paused = False

    # Reading

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        callers, limits = self._callers, self._callers.limits
        callers.open.add(self)
        self._deadline_s = monotonic() + limits.idle_timeout
        if len(callers.open) > limits.max_connections:
            message = f"The gateway has its limit of {limits.max_connections} connections open."
            self._reader.refuse(Refusal("overloaded", message, retry_after_s=1))

    def reconfigure(self, most_bytes: int) -> None:
        self._reader.reconfigure(most_bytes)

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        before = reader.call
        reader.feed(data, not self._pending)
        if reader.call is not None:
            latest_s = monotonic() + self._callers.limits.upload_timeout
            # Each byte buys a little time, so that a trickle cannot hold on for ever.
            bought_s = self._deadline_s + len(data) / SLOWEST_UPLOAD_BYTES_PER_S
            self._deadline_s = min(latest_s, bought_s) if reader.call is before else latest_s
        if self._pending:
            self._serve_next()

    def _on_head(self, call: Call) -> None:
        self._callers.service.screen(call)
        if len(self._pending) >= MAX_PIPELINED:
            raise invalid(f"More than {MAX_PIPELINED} requests were sent ahead of their answers.")
        # The parser has checked that it is digits, but thousands of zeros would trouble int().
        if float(call.declared_length or 0) > self._callers.limits.max_body_size:
            raise body_too_large(self._callers.limits.max_body_size)
        if b"expect" in call.headers and call.speaks_chunks and not (self._call or self._pending):
            self._transport.write(http.CONTINUE)

    def _on_call(self, call: Call) -> None:
        self._pending.append(call)
        if call.refusal:
            self._serve_next()

    def _serve_next(self) -> None:
        if self._pending and self._call is None and not (self.paused or self._closing):
            self._used = True
            call = self._call = self._pending.popleft()
            self._callers.service.serve(self, call)

    # Answering

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        """A whole answer. `headers` are finished lines."""
        if (call := self._call) is not None:
            head = self._head(call, status, b"%bcontent-length: %d\r\n" % (headers, len(body)))
            self._finish(call, head if call.method == b"HEAD" else head + body)

    def begin(self, status: int, headers: bytes, data: bytes) -> None:
        if (call := self._call) is not None:
            if call.speaks_chunks:
                headers, data = headers + b"transfer-encoding: chunked\r\n", http.chunk(data)
            self._transport.write(self._head(call, status, headers) + data)

    def write(self, data: bytes) -> None:
        if (call := self._call) is not None:
            self._transport.write(
                b"%x\r\n%b\r\n" % (len(data), data) if call.speaks_chunks else data
            )

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        """Writes bytes that are already a chunk, if this caller reads chunks."""
        return self._transport.write if self._call and self._call.speaks_chunks else None

    def end(self, data: bytes) -> None:
        if (call := self._call) is not None:
            self._finish(call, http.chunk(data) + http.LAST_CHUNK if call.speaks_chunks else data)

    def abort(self) -> None:
        self._transport.abort()

    def _head(self, call: Call, status: int, headers: bytes) -> bytes:
        if self._callers.draining:
            call.keep_alive = False
        end = b"\r\n" if call.keep_alive else b"connection: close\r\n\r\n"
        return b"".join((http.STATUS_LINES[status], headers, call.reply_headers, end))

    def _finish(self, call: Call, data: bytes) -> None:
        callers = self._callers
        self._call = self.listener = None
        callers.budget.free(call)
        self._transport.write(data)
        if not call.keep_alive or callers.draining:
            self._close(linger=call.refusal is not None)
        elif self._pending:
            self._serve_next()
        elif self._reader.call is None:
            self._deadline_s = monotonic() + callers.limits.idle_timeout

    # Back-pressure, timeouts and closing

    def pause_writing(self) -> None:
        self.paused = True
        if self.listener:
            self.listener.caller_paused(True)

    def resume_writing(self) -> None:
        self.paused, self._stuck = False, None
        if self.listener:
            self.listener.caller_paused(False)
        self._serve_next()

    def sweep(self, now: float) -> None:
        limits = self._callers.limits
        if self.paused or self._closing:
            unsent = self._transport.get_write_buffer_size()
            if self._stuck is None or unsent < self._stuck[0]:
                self._stuck = unsent, now
            elif now - self._stuck[1] >= limits.slow_reader_timeout:
                self.abort()
        if now < self._deadline_s:
            return
        if self._reader.call is not None:
            message = (
                f"The request stalled for {limits.upload_timeout:g} s, or came slower than "
                f"{SLOWEST_UPLOAD_BYTES_PER_S} bytes a second. Send it again."
            )
            self._reader.refuse(Refusal("upload_timeout", message))
        elif self._call is None and not self._pending:
            self._close(linger=False)

    def drain(self, now: float) -> None:
        """Close if idle. One that has only just connected gets a moment to send its request."""
        if self._reader.call is None:
            self._deadline_s = min(self._deadline_s, now if self._used else now + 1)
            self.sweep(now)

    def _close(self, *, linger: bool) -> None:
        self._closing = True
        self._drop_calls()
        if linger:
            # Closing on unread bytes sends a reset, which can destroy the refusal on its way.
            self._deadline_s = monotonic() + self._callers.limits.upload_timeout
            if self._transport.can_write_eof():
                self._transport.write_eof()
        else:
            self._deadline_s = math.inf
            self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closing = True
        self._callers.open.discard(self)
        listener, call = self.listener, self._call
        self._call = self.listener = None
        self._drop_calls()
        if listener:
            listener.caller_left()
        if call:
            self._callers.budget.free(call)

    def _drop_calls(self) -> None:
        self._reader.close()
        while self._pending:
            self._callers.budget.free(self._pending.pop())
