"""What a stream's caller has been sent, and what is held back so that it can be made again.

Held back are: all before the first token; a token of only whitespace, until the next, since a
template would trim it from a continuation; the opening and closing of blocks, and the ids of half
a character, likewise; a tool call, until the answer is whole; and whole answers that could not be
continued, if the tenant asks for that.
"""

from typing import Any, Literal

from backstay.wire import sse
from backstay.wire.answers import TOKEN, Event
from backstay.wire.apis import CHAT, RESPONSES, Api
from backstay.wire.block_seam import BlockSeam
from backstay.wire.blocks import Blocks, framed, step_of
from backstay.wire.lenient import dumps, loads
from backstay.wire.seam import Kind, Place, Seam, has_more_than_text, index_of, output_of, texts_of
from backstay.wire.token_ids import TokenIds

Hold = Literal["nothing", "tool_calls", "unsafe"]

_MOST_BLANKS = 32
_MOST_PLACES = 4096
_EVENT_BYTES_PER_BYTE = 16  # an event is mostly frame
_NOT_TEXT = "part of a tool call, or of something else but text, was sent"


class Transcript:
    def __init__(self, api: Api, hold: Hold, most_bytes: int, *, is_unsafe: bool) -> None:
        self._api = api
        self._hold = hold
        self._most_bytes = most_bytes
        self._holds_all = self._holds_from_start = hold == "unsafe" and is_unsafe
        self._held: list[bytes] = []
        self._held_bytes = self._bytes = self._tokens = 0
        # Since the last `compact`, one string for each token. The relay appends to these two.
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self._recent: dict[Place, list[str]] = {
            (0, "content"): self.content,
            (0, "reasoning"): self.reasoning,
        }
        self._older: dict[Place, list[str]] = {}
        self._first: dict[str, Any] = {}
        self._reasoning_key = ""
        self._finished: set[int] = set()
        self.blocks = None if api.shape == "openai" else Blocks(are_items=api is RESPONSES)
        self.ids: TokenIds | None = None
        self.seam: Seam | None = None
        self._block_seam: BlockSeam | None = None
        self.has_begun = False  # whether any event has been let go
        self.unsaveable = ""  # why no other attempt could take over

    @property
    def is_open(self) -> bool:
        """Whether an ordinary token may go straight to the caller."""
        return self.has_begun and not (self._held or self._holds_all or self.seam or self.ids)

    @property
    def tokens(self) -> int:
        return self._tokens + sum(map(len, self._recent.values()))

    def take(self, event: bytes, kind: Event) -> bytes:
        """What to send now. Raises Mismatch."""
        if kind is Event.COMMENT:
            return event if self.has_begun else b""
        chunk = _chunk(event)
        if self.seam is None or not chunk:
            return self._take(event, kind, chunk)
        if self._block_seam is not None:
            mended = self._block_seam.mend(chunk)
            return b"".join(self._take(framed(each), kind, each) for each in mended)
        is_left = self.seam.mend(chunk)
        return self._take(b"data: %b\n\n" % dumps(chunk), kind, chunk) if is_left else b""

    def mend_last(self, event: bytes) -> bytes:
        """The API's last event, which may repeat the whole answer. Raises Mismatch."""
        if self._block_seam is None:
            return event
        return b"".join(map(framed, self._block_seam.mend(_chunk(event))))

    def _take(self, event: bytes, kind: Event, chunk: dict[str, Any]) -> bytes:
        self._held.append(event)
        self._held_bytes += len(event)
        if self._held_bytes > self._most_bytes * _EVENT_BYTES_PER_BYTE:
            self._hold, self._holds_all = "nothing", False
        elif self._should_hold(kind, chunk):
            return b""
        if len(self._held) > 1:
            return self.release()
        self._held, self._held_bytes = [], 0
        self._remember(chunk)
        return event

    def release(self, *, is_last: bool = False) -> bytes:
        held, self._held, self._held_bytes = self._held, [], 0
        self.has_begun |= bool(held)
        if not is_last:  # nothing can follow a whole answer, so it need not be read again
            for event in held:
                self._remember(_chunk(event))
        return b"".join(held)

    def drop_held(self) -> None:
        """Its attempt has failed, and the caller never saw it."""
        self._held, self._held_bytes, self._holds_all = [], 0, self._holds_from_start

    def compact(self) -> bool:
        """Call now and then: a string for each token takes ten times the memory of its text.

        Returns whether any text has been sent since the last call.
        """
        before = self._tokens
        for place, parts in self._recent.items():
            if parts:
                text = "".join(parts)
                self._tokens += len(parts)
                self._bytes += len(text.encode(errors="surrogatepass"))
                self._older.setdefault(place, []).append(text)
                parts.clear()
        if self._bytes > self._most_bytes:
            self.unsaveable = self.unsaveable or "it is longer than failover.max_remembered"
        if self.unsaveable:
            self._older.clear()
        return self._tokens > before or (self._api.shape != "openai" and self.is_open)

    def text(self, kind: Kind) -> str:
        self.compact()
        return "".join(self._older.get((0, kind), ()))

    def new_seam(self, *, replay: bool) -> Seam:
        self.compact()
        identity = {key: value for key, value in self._first.items() if key in ("id", "created")}
        self.seam = Seam(identity, self._reasoning_key)
        if replay:
            self.seam.finished = set(self._finished)
            self.seam.repeated = {place: "".join(parts) for place, parts in self._older.items()}
        self._block_seam = self._new_block_seam(self.seam)
        return self.seam

    def closing(self, stop: str | None, tokens: tuple[int, int], *, with_usage: bool) -> bytes:
        """The end of an answer that met the string `stop`, or else its limit, at the seam."""
        if (block_seam := self._new_block_seam(Seam({}))) is not None:
            return block_seam.closing(stop, *tokens)
        reason = "stop" if stop else "length"
        frame = {k: v for k, v in self._first.items() if k in ("id", "object", "created", "model")}
        output: dict[str, object] = {"delta": {}} if self._api is CHAT else {"text": ""}
        chunks = [frame | {"choices": [{"index": 0, **output, "finish_reason": reason}]}]
        if with_usage:
            usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}
            usage["total_tokens"] = sum(tokens)
            chunks.append(frame | {"choices": [], "usage": usage})
        return b"".join(b"data: %b\n\n" % dumps(chunk) for chunk in chunks) + sse.DONE

    def _new_block_seam(self, seam: Seam) -> BlockSeam | None:
        if self.blocks is None:
            return None
        texts: dict[Kind, str] = {"content": self.text("content")}
        return BlockSeam(seam, self.blocks, texts | {"reasoning": self.text("reasoning")})

    def _should_hold(self, kind: Event, chunk: dict[str, Any]) -> bool:
        if self.blocks is not None:
            return self._should_hold_step(chunk)
        choices = _choices(chunk)
        outputs = [output_of(choice) for choice in choices]
        texts = [item for output in outputs for item in texts_of(output).items()]
        if self._hold != "nothing" and not self.unsaveable:
            self._holds_all |= any(o.get("tool_calls") or o.get("function_call") for o in outputs)
            self._holds_all |= self._hold == "unsafe" and "reasoning" in dict(texts)
        if self._holds_all or (kind is not TOKEN and not self.has_begun):
            return True
        if texts:
            is_early = self._api is CHAT and all(text.isspace() for _, text in texts)
        else:
            is_early = kind is not TOKEN and any(map(_has_only_ids, choices))
        return is_early and len(self._held) <= _MOST_BLANKS

    def _should_hold_step(self, chunk: dict[str, Any]) -> bool:
        """So a stream can only break off inside a block, after some of its text."""
        step = step_of(chunk)
        if self.unsaveable:
            return False
        if self._hold != "nothing":
            self._holds_all |= step.role == "opens" and step.kind is None
        if self._holds_all:
            return True
        if step.role == "text":
            return not step.text.strip() and len(self._held) <= _MOST_BLANKS
        if step.role == "other":
            return len(self._held) > 1 or not self.has_begun
        return step.role != "adds"

    def _remember(self, chunk: dict[str, Any]) -> None:
        self.has_begun = True
        if self.blocks is not None:
            step = step_of(chunk)
            if not self.blocks.note(chunk, step):
                self.unsaveable = _NOT_TEXT
            if step.kind and step.text:
                self._recent[0, step.kind].append(step.text)
            return
        if not self._first:
            self._first = {key: chunk[key] for key in chunk if key != "choices"}
            for choice in _choices(chunk):
                if prompt := choice.get("prompt_token_ids"):
                    self.ids = TokenIds(prompt, self._most_bytes)
        for choice in _choices(chunk):
            index, output = index_of(choice), output_of(choice)
            if len(self._recent) + len(self._finished) > _MOST_PLACES:
                self.unsaveable = "it has too many choices"
                return
            for kind, text in texts_of(output).items():
                self._recent.setdefault((index, kind), []).append(text)
                if kind == "reasoning" and not self._reasoning_key:
                    self._reasoning_key = "reasoning" + "_content" * (not output.get("reasoning"))
            if has_more_than_text(choice):
                self.unsaveable = _NOT_TEXT
            if self.ids is not None:
                self.ids.note(choice)
            if choice.get("finish_reason"):
                self._finished.add(index)


def _chunk(event: bytes) -> dict[str, Any]:
    try:
        chunk = loads(sse.field(event, b"data") or b"")
    except (ValueError, RecursionError):
        return {}
    return chunk if isinstance(chunk, dict) else {}


def _has_only_ids(choice: dict[str, Any]) -> bool:
    return bool(choice.get("token_ids")) and not choice.get("finish_reason")


def _choices(chunk: dict[str, Any]) -> list[dict[str, Any]]:
    choices = chunk.get("choices")
    return [c for c in choices if isinstance(c, dict)] if isinstance(choices, list) else []
