"""One try of a request on one replica. It ends in exactly one verdict."""

import asyncio
import re
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from backstay.gateway.fleet import Link
from backstay.gateway.upstream import Connection, explain
from backstay.records.verdict import Verdict
from backstay.wire import http
from backstay.wire.answers import TOKEN, Answer, Event, decode_token
from backstay.wire.apis import Api
from backstay.wire.seam import Mismatch
from backstay.wire.sse import DONE, EventSplitter, EventTooLarge
from backstay.wire.transcript import Transcript

# A plain answer is held back until it is whole, so that it can still be retried. Past this size it
# flows on.
MAX_HELD_BYTES = 2**20

_OK = Verdict.OK
_MOVES = (Verdict.MOVED, Verdict.STALLED)
_BINARY = b"application/octet-stream"
_LAST_EVENTS = {
    "openai": DONE,
    "anthropic": b'event: message_stop\ndata: {"type":"message_stop"}\n\n',
}
_VERDICTS = {
    401: Verdict.FAILED,  # the replica's key is wrong, which is not the caller's fault
    404: Verdict.MISSING,
    429: Verdict.BUSY,
    501: Verdict.MISSING,  # llama.cpp's answer for a route that is switched off
    503: Verdict.BUSY,
}


# llama.cpp answers 500 to requests that it cannot take, such as a picture for a text model.
_CALLERS_FAULT = re.compile(
    "is not supported|requires --jinja|Jinja Exception|Failed to load image"
)


# What vLLM tells every request that it held, with any status, when its engine crashes.
_ENGINE_DIED = "EngineCore encountered an issue"


def _verdict_for(status: int, message: str | None) -> Verdict:
    if message and message.startswith(_ENGINE_DIED):
        return Verdict.BROKEN
    if status == 500 and _CALLERS_FAULT.search(message or ""):
        return Verdict.REJECTED
    return _VERDICTS.get(status) or (Verdict.REJECTED if 400 <= status < 500 else Verdict.FAILED)


class Owner(Protocol):
    def transcript(self, attempt: "Attempt") -> Transcript: ...

    def could_move(self) -> bool: ...

    def note_first_token(self, attempt: "Attempt") -> None: ...

    def relay(self, attempt: "Attempt", data: bytes) -> None: ...

    def conclude(self, attempt: "Attempt", verdict: Verdict) -> None: ...


class Attempt(Struct, eq=False):
    owner: Owner
    api: Api
    link: Link
    answer: Answer
    _head: bytes
    _body: bytes
    model: str
    prompt_tokens: int
    began_s: float
    has_tools: bool = False
    status: int = 0
    headers: bytes = b""  # for the caller
    held: bytes = b""  # a plain body, or a stream's last events
    flowing: bool = False  # whether the caller has been sent any of it
    write_chunk: Callable[[bytes], None] | None = None  # straight to the caller
    tokens: int = 0  # events that carried output
    noted_tokens: int = 0
    first_token_s: float = 0.0
    ended_s: float = 0.0  # of a normal finish
    reason: str = ""  # for a verdict other than OK
    is_paused: bool = False
    was_lost: bool = False  # its connection was, as in a crash
    differs: bool = False  # from what the caller has, and so was dropped
    _connection: Connection | None = None
    _connecting: asyncio.Task[None] | None = None
    _events: EventSplitter | None = None
    transcript: Transcript | None = None
    _tap: Callable[["Attempt", bytes], None] | None = None

    @property
    def is_stream(self) -> bool:
        return self._events is not None

    @property
    def saw_engine_die(self) -> bool:
        return (self.answer.error or "").startswith(_ENGINE_DIED)

    @property
    def could_move(self) -> bool:
        return self.owner.could_move()

    def start(self, now: float) -> None:
        connection = self._connection = self.link.pool.take(now)
        if connection is not None:
            connection.send(self, self._head, self._body)
        else:
            self._connecting = asyncio.create_task(self._connect())

    def pause(self, paused: bool) -> None:
        self.is_paused = paused
        if self._connection is not None:
            self._connection.pause(paused)

    def tap(self, look: Callable[["Attempt", bytes], None]) -> None:
        """Show `look` the next event that carries output. The others cost nothing more."""
        self._tap = look
        if self._connection is not None:
            self._connection.suspend_shortcut()

    def stop(self, verdict: Verdict, reason: str = "") -> None:
        """End here. Unless the answer is whole, closing the connection stops the engine."""
        if verdict in _MOVES and self._events is not None and self.answer.lacks_only_its_end:
            self._end_stream(b"", b"")
        else:
            self._drop(verdict, reason)

    def _drop(self, verdict: Verdict, reason: str) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        if self._connection is not None:
            self._connection.close()
        self._connecting = self._connection = None
        self.reason = reason
        self.owner.conclude(self, verdict)

    async def _connect(self) -> None:
        try:
            self._connection = await self.link.pool.connect()
        except OSError as error:
            self._connecting = None
            self.stop(Verdict.UNREACHABLE, explain(error))
        else:
            self._connecting, self.was_lost = None, False
            self._connection.send(self, self._head, self._body)

    def on_data(self, data: bytes, complete: bool) -> None:
        if not self.status:
            self._read_head()
        if self._events is None:
            self._on_plain(data, complete)
            return
        try:
            events = self._events.feed(data)
        except EventTooLarge:
            self.stop(Verdict.FAILED, "it sent an event that is too large")
            return
        if complete:
            events += self._events.finish()
        self._on_events(events, complete)

    def _on_events(self, events: list[bytes], complete: bool) -> None:
        transcript, data, last = self.transcript, b"", b""
        assert transcript is not None and self._events is not None
        seam = transcript.seam
        try:
            for event in events:
                kind = self.answer.read_event(event)
                if kind is Event.END or kind is Event.ERROR:
                    complete, last = True, transcript.mend_last(event) if kind is Event.END else b""
                    break
                if kind is TOKEN:
                    self._note_token(event)
                elif kind is Event.UNASKED:
                    continue
                data += transcript.take(event, kind)
                if seam is not None and seam.stopped:
                    break
        except Mismatch:
            if data:
                self.owner.relay(self, data)
            # Finding out how an engine treats reasoning must not use up the request's attempts.
            self.differs = True
            verdict = Verdict.MOVED if seam and seam.is_about_reasoning else Verdict.REJECTED
            self._drop(verdict, "made again, the answer came out differently")
            return
        if seam is not None and seam.stopped:
            if data:
                self.owner.relay(self, data)
            self.stop(_OK)
            return
        if complete:
            self._end_stream(data, last)
            return
        if data:
            self.owner.relay(self, data)
        if self._connection is not None:
            is_open = self.write_chunk and transcript.is_open and self._events.is_between_events
            self._connection.shortcut = self._pass_token if is_open else None

    def _note_token(self, event: bytes) -> None:
        if not self.tokens:
            self.owner.note_first_token(self)
        self.tokens += 1
        if (look := self._tap) is not None:
            self._tap = None
            look(self, event)

    def _pass_token(self, chunk: bytes) -> bool:
        """Hand on a chunk that is one ordinary token, unframed and unsplit (benchmarks/cost)."""
        size, _, event = chunk.partition(b"\r\ndata:")
        try:
            if int(size, 16) != len(event) + 3 or not event.endswith(b"\n\n\r\n"):
                return False
            choice = decode_token(event).choices[0]
        except (ValueError, RecursionError):
            return False
        delta, transcript = choice.delta, self.transcript
        assert transcript is not None
        text, thought = delta.content or choice.text, delta.reasoning or delta.reasoning_content
        if text and not (thought or text.isspace()):
            transcript.content.append(text)
        elif thought and not (text or thought.isspace()):
            transcript.reasoning.append(thought)
        else:
            return False
        self.tokens += 1
        self.write_chunk(chunk)  # type: ignore[misc]
        return True

    def on_lost(self, reason: str) -> None:
        assert self._connection is not None
        self.was_lost = True  # a stale connection too, if the engine then takes no new one
        if self._connection.was_stale:
            self._connection = None
            self._connecting = asyncio.create_task(self._connect())
        elif self._events is not None and self.answer.finished:
            self._end_stream(b"", b"")
        else:
            self.stop(Verdict.BROKEN, reason)

    def _read_head(self) -> None:
        connection = self._connection
        assert connection is not None
        self.status, self._body = connection.status, b""
        kind = connection.header(b"content-type") or b"application/json"
        if self.status == 200 and kind.startswith(b"text/event-stream"):
            self._events, self.headers = EventSplitter(), http.EVENT_STREAM
            self.transcript = self.owner.transcript(self)
            return
        self.headers = b"content-type: %b\r\n" % kind
        if self.status == 429:
            self.headers += b"retry-after: %b\r\n" % (connection.header(b"retry-after") or b"1")

    def _on_plain(self, data: bytes, complete: bool) -> None:
        answer = self.answer
        held = self.held = self.held + data
        is_large = self.flowing or len(held) > MAX_HELD_BYTES
        if self.status != 200:
            if complete or is_large:
                answer.read_error(held)
                reason = f"it answered {self.status}: {answer.error}"
                if self.status == 401:
                    reason = "it refused the gateway's key"
                self._finish(_verdict_for(self.status, answer.error), reason)
            return
        if not self.api.output_fields and _BINARY in self.headers:
            if complete:  # vectors as bytes have no mark of their end but HTTP's
                self._finish(_OK)
                return
        elif is_large:
            answer.read_piece(held, last=complete)
        elif complete:
            answer.read_plain(held)
        if complete and answer.finished:
            self._finish(_OK)
        elif complete or answer.error:
            self._fail()
        elif is_large:
            self.held = b""
            self.owner.relay(self, held)

    def _end_stream(self, data: bytes, last_event: bytes) -> None:
        assert self.transcript is not None
        answer, seam = self.answer, self.transcript.seam
        is_whole = answer.lacks_only_its_end or (
            answer.finished and (last_event or answer.has_every_choice)
        )
        if is_whole and not (seam and seam.is_behind):
            last_event = last_event or _LAST_EVENTS.get(self.api.shape, b"")
            self.held = data + self.transcript.release(is_last=True) + last_event
            self._finish(_OK)
            return
        if data:  # the transcript counts it as sent
            self.owner.relay(self, data)
        self._fail()

    def _fail(self) -> None:
        """A 200 that did not reach a normal finish."""
        answer = self.answer
        if answer.error_status is None or not 400 <= answer.error_status < 600:
            was_cut = answer.was_aborted or (self._events is not None and not answer.error)
            reason = answer.error or "the answer ended with no finish reason"
            self.stop(Verdict.BROKEN if was_cut else Verdict.FAILED, reason)
            return
        if not self.flowing:  # the error that the engine would have given a plain call
            self.status, self.headers = answer.error_status, http.JSON
            self.held = answer.error_body
        self.stop(_verdict_for(answer.error_status, answer.error), f"it reported: {answer.error}")

    def _finish(self, verdict: Verdict, reason: str = "") -> None:
        """End with the connection fit for another request."""
        assert self._connection is not None
        if self.is_paused:
            self._connection.pause(False)
        self._connection.release()
        self._connection = None
        self.reason = reason
        self.owner.conclude(self, verdict)
