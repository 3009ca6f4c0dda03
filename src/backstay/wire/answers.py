"""Reads how an engine's answer is going: its tokens, and whether it reached a normal finish.

Neither a 200 nor `[DONE]` proves a finish. Only each API's own word for one does.
"""

import re
from enum import Enum, auto
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from backstay.wire import sse
from backstay.wire.apis import Api
from backstay.wire.lenient import loads

_ABNORMAL = ("abort", "error", "cancelled", "failed")
_CACHED = ("cache_read_input_tokens", "cache_creation_input_tokens")
_TAIL_BYTES = 1024
_ABORT_MARK = re.compile(rb'[{,]\s*"finish_reason":\s*"abort"')
_USAGE_MARK = re.compile(rb'[{,]\s*"(\w+_tokens)":\s*(\d{1,12})')


class Event(Enum):
    TOKEN = auto()  # relay it; it carries output
    OTHER = auto()  # relay it
    COMMENT = auto()  # a ping, which proves nothing
    UNASKED = auto()  # usage that only the gateway asked for
    END = auto()  # the API's last event
    ERROR = auto()  # an error or an abort, which the caller is told of in Backstay's words


TOKEN, OTHER = Event.TOKEN, Event.OTHER  # a global is found faster than an enum's member


_MOST_TOKENS = 2**40
_Count = Annotated[int, Meta(ge=0, lt=_MOST_TOKENS)]


class _Choice(Struct, gc=False):
    finish_reason: str | None = None
    index: int = 0
    delta: dict[str, Any] | None = None
    text: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    reasoning_tokens: _Count | None = None  # SGLang's place for it


class _Timings(Struct, gc=False):
    """llama.cpp ends every stream with these."""

    prompt_n: _Count
    predicted_n: _Count
    cache_n: _Count = 0


class _Completion(Struct, gc=False):
    choices: list[_Choice]
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: None = None  # anything else fails the decode, and takes the careful path


class _TokenDelta(Struct, frozen=True, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[()] | None = None


class _TokenChoice(Struct, gc=False):
    delta: _TokenDelta = _TokenDelta()
    text: str | None = None
    index: Literal[0] = 0
    finish_reason: None = None


class Token(Struct, gc=False):
    """An event that only adds text to the first choice. Any other fails to decode as this."""

    choices: tuple[_TokenChoice]
    usage: None = None
    error: None = None


class _Envelope(Struct, gc=False):
    """A reply of vectors or scores, less the many numbers."""

    usage: Any = None
    error: None = None


_decode_completion = msgspec.json.Decoder(_Completion).decode
decode_token = msgspec.json.Decoder(Token).decode
_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class Answer(Struct, gc=False):
    """One attempt's answer, streamed or plain."""

    _api: Api
    _choices: int = 1  # how many were asked for
    hides_usage: bool = False
    input_tokens: int | None = None  # as the engine counts them, if it says
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    error: str | None = None
    error_status: int | None = None
    was_aborted: bool = False
    error_body: bytes = b""
    _unfinished: set[object] = set()  # choices that have begun
    _finished: set[object] = set()
    _tail: bytes = b""

    @property
    def finished(self) -> bool:
        return bool(self._finished) and self._unfinished <= self._finished and not self.error

    @property
    def has_every_choice(self) -> bool:
        """Some engines ignore `n`, so this is asked only of a stream that had no last event."""
        return len(self._finished) >= self._choices

    @property
    def lacks_only_its_end(self) -> bool:
        """Every choice has finished normally, so nothing that follows can spoil the answer."""
        is_whole = self.has_every_choice and self._unfinished <= self._finished
        return is_whole and self._api.shape == "openai" and not self.was_aborted

    def read_event(self, event: bytes) -> Event:
        if self._api.shape == "openai":
            # Once for each token of every stream (benchmarks/cost, streamed events).
            try:
                completion = _decode_completion(event[5:])
            except (ValueError, RecursionError):
                pass
            else:
                return self._read_completion(completion)
        data = sse.field(event, b"data")
        if data is None:
            if (error := sse.field(event, b"error")) is None:
                return Event.COMMENT
            return self.read_error(error)  # older llama.cpp builds
        if data == b"[DONE]":
            return Event.END
        value = _object(data)
        if value.get("error") or "error" in (value.get("object"), value.get("type")):
            return self.read_error(data)
        if sse.field(event, b"event") == b"error":
            return self.read_error(data)
        if self._api.shape == "anthropic":
            return self._read_message_event(value)
        if self._api.shape == "responses":
            return self._read_response_event(value)
        return self._read_completion(_loose_completion(value))

    def read_plain(self, data: bytes) -> None:
        """Read a whole body that came with a 200."""
        try:
            if not self._api.output_fields:
                self._read_usage(_decode_envelope(data).usage)
                self._finish(0, "stop")
                return
            if self._api.shape == "openai":
                self._read_completion(_decode_completion(data))
                return
        except (ValueError, RecursionError):
            pass
        value = _object(data)
        self._read_usage(value.get("usage"))
        if value.get("error") or value.get("object") == "error":
            self.read_error(data)
        elif not self._api.output_fields:
            # Some rerankers answer with a bare array.
            self._finish(0, "stop" if value or data.strip().endswith(b"]") else None)
        elif self._api.shape == "anthropic":
            self._finish(0, value.get("stop_reason"))
        elif self._api.shape == "responses":
            self._finish(0, "stop" if value.get("status") in ("completed", "incomplete") else None)
        else:
            self._read_completion(_loose_completion(value))

    def read_piece(self, data: bytes, *, last: bool) -> None:
        """Read part of a plain body too large to decode on the event loop, by its marks alone."""
        window = self._tail + data
        self._tail = window[-_TAIL_BYTES:]
        if b'"abort"' in window and _ABORT_MARK.search(window):
            self._finish(0, "abort")
        elif last:
            self._read_usage({k.decode(): int(n) for k, n in _USAGE_MARK.findall(self._tail)})
            self._finish(0, "stop" if window.rstrip().endswith((b"}", b"]")) else None)

    def read_error(self, data: bytes) -> Event:
        """Read an error in any dialect: nested, flat or plain text."""
        value, self.error_body = _object(data), data
        error = value.get("error") or value
        if isinstance(error, dict):
            message, code = error.get("message") or error.get("detail"), error.get("code")
            self.error_status = code if type(code) is int else None
        else:
            message = error
        self.error = str(message or data[:500].decode(errors="replace").strip() or "no reason")[
            :500
        ]
        return Event.ERROR

    def _read_completion(self, completion: _Completion) -> Event:
        if (usage := completion.usage) is not None:
            self.input_tokens, self.output_tokens = usage.prompt_tokens, usage.completion_tokens
            if usage.prompt_tokens_details is not None:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
            self.reasoning_tokens = (usage.completion_tokens_details or usage).reasoning_tokens
            if self.hides_usage and not completion.choices:
                return Event.UNASKED
        elif (timings := completion.timings) is not None and self._choices == 1:
            self.input_tokens = timings.prompt_n + timings.cache_n
            self.cached_tokens, self.output_tokens = timings.cache_n, timings.predicted_n
        kind = OTHER
        for choice in completion.choices:
            delta = choice.delta
            if choice.text or (delta and (delta.get("content") or _has_output(delta))):
                kind = TOKEN
            if not choice.finish_reason:
                self._unfinished.add(choice.index)
            elif not self._finish(choice.index, choice.finish_reason):
                return Event.ERROR
        return kind

    def _read_message_event(self, value: dict[str, Any]) -> Event:
        kind = value.get("type")
        if kind == "message_start":
            self._read_usage(_inner(value, "message").get("usage"))
            self.output_tokens = None  # a placeholder at this point
        elif kind == "message_delta":
            self._read_usage(value.get("usage"))
            if not self._finish(0, _inner(value, "delta").get("stop_reason")):
                return Event.ERROR
        elif kind == "message_stop":
            return Event.END
        return TOKEN if kind == "content_block_delta" else Event.OTHER

    def _read_response_event(self, value: dict[str, Any]) -> Event:
        kind, response = str(value.get("type")), _inner(value, "response")
        if kind in ("response.completed", "response.incomplete"):
            self._read_usage(response.get("usage"))
            return Event.END if self._finish(0, response.get("status", "stop")) else Event.ERROR
        if kind == "response.failed":
            self.error = str(_inner(response, "error").get("message") or "no reason")[:500]
            return Event.ERROR
        return TOKEN if kind.endswith(".delta") else Event.OTHER

    def _finish(self, index: object, reason: object) -> bool:
        """Note a choice's finish reason, if it has one. False if that is not a normal one."""
        if reason in _ABNORMAL:
            self.error = f"the engine ended the answer with {reason!r}"
            self.was_aborted = True
            return False
        if reason:
            self._finished.add(index)
        return True

    def _read_usage(self, usage: object) -> None:
        if isinstance(usage, dict):
            given = usage.get("input_tokens", usage.get("prompt_tokens", usage.get("total_tokens")))
            if self._api.shape == "anthropic":  # which counts cached tokens apart from the rest
                given = sum(_count(usage.get(name)) or 0 for name in ("input_tokens", *_CACHED))
            self.input_tokens = _count(given) or self.input_tokens
            self.output_tokens = _count(usage.get("output_tokens", usage.get("completion_tokens")))
            cached = _inner(usage, "input_tokens_details").get("cached_tokens")
            cached = _count(usage.get("cache_read_input_tokens", cached))
            self.cached_tokens = self.cached_tokens if cached is None else cached
            thought = _inner(usage, "output_tokens_details").get("reasoning_tokens")
            self.reasoning_tokens = _count(thought)


def _has_output(delta: dict[str, Any]) -> bool:
    return any(value for key, value in delta.items() if key != "role")


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < _MOST_TOKENS else None


def _object(data: bytes) -> dict[str, Any]:
    try:
        value = loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _inner(value: dict[str, Any], name: str) -> dict[str, Any]:
    inner = value.get(name)
    return inner if isinstance(inner, dict) else {}


def _loose_completion(value: dict[str, Any]) -> _Completion:
    """For a chunk with `NaN` in it, or with a type that a later engine has changed."""
    usage, choices = _inner(value, "usage"), value.get("choices")
    return _Completion(
        [
            _Choice(
                choice.get("finish_reason"),
                _count(choice.get("index")) or 0,
                _inner(choice, "delta"),
                choice.get("text"),
            )
            for choice in (choices if isinstance(choices, list) else ())
            if isinstance(choice, dict)
        ],
        _Usage(
            _count(usage.get("prompt_tokens")),
            _count(usage.get("completion_tokens")),
            _Details(_count(_inner(usage, "prompt_tokens_details").get("cached_tokens"))),
        )
        if usage
        else None,
    )
