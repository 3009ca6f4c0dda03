"""The blocks of a Messages stream, or the items of a Responses stream, that a caller has been sent.

Both APIs open a block, add to it and close it. A block whose engine has gone is closed from here.
"""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from backstay.wire.lenient import dumps
from backstay.wire.seam import Kind

Json = dict[str, Any]
# "adds" is whatever puts something else than text in a block, such as a tool's arguments.
Role = Literal["head", "opens", "text", "adds", "closes", "end", "other"]

_MOST_BLOCKS = 256
_ROLES: dict[str, Role] = {
    "message_start": "head",
    "content_block_start": "opens",
    "content_block_stop": "closes",
    "message_delta": "end",
    "response.created": "head",
    "response.in_progress": "head",
    "response.completed": "end",
    "response.incomplete": "end",
}
_KINDS: dict[str, Kind] = {
    "text": "content",
    "text_delta": "content",
    "thinking": "reasoning",
    "thinking_delta": "reasoning",
    "message": "content",
    "output_text": "content",
    "response.output_text.delta": "content",
    "reasoning": "reasoning",
    "reasoning_text": "reasoning",
    "summary_text": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}
_ADDRESS = ("type", "index", "item_id", "output_index", "content_index", "summary_index")


class Step(Struct, gc=False):
    """What one event does."""

    role: Role
    key: str = ""  # of its block, within one attempt
    kind: Kind | None = None
    text: str = ""


def inner(value: Json, name: str) -> Json:
    found = value.get(name)
    return found if isinstance(found, dict) else {}


def step_of(event: Json) -> Step:
    name, item, text = str(event.get("type")), inner(event, "item"), event.get("delta")
    # llama.cpp does not number the items of a response.
    key = event.get("index", event.get("output_index", event.get("item_id")))
    key = str((item.get("call_id") or item.get("id")) if key is None else key)
    role = _ROLES.get(name)
    if name == "content_block_delta":
        delta = inner(event, "delta")
        name, text = str(delta.get("type")), delta.get("text", delta.get("thinking"))
        role = "closes" if name == "signature_delta" else "adds"
    if name in _KINDS and isinstance(text, str):
        return Step("text", key, _KINDS[name], text)
    if role == "opens" or name.endswith(("_item.added", "_part.added")):
        opened = item or inner(event, "part") or inner(event, "content_block")
        return Step("opens", key, _KINDS.get(str(opened.get("type"))))
    if name.endswith(".done"):
        return Step("closes", key)
    return Step(role or ("adds" if "item_id" in event else "other"), key)


def framed(event: Json) -> bytes:
    name = str(event.get("type")).encode(errors="replace")
    return b"event: %b\ndata: %b\n\n" % (b"".join(name.split()), dumps(event))


class Block(Struct):
    kind: Kind
    openers: list[Json] = []  # a block's one, or an item's and then its part's
    address: Json = {}  # the fields that its deltas share
    length: int = 0  # of its text
    closed: set[str] = set()  # the types of the closing events that were sent

    @property
    def is_item(self) -> bool:
        return "item" in self.openers[0]

    def delta(self, text: str, like: Json) -> Json:
        if self.is_item:
            plain: Json = {"logprobs": []} if self.kind == "content" else {}
            return plain | like | self.address | {"delta": text}
        name = "text" if self.kind == "content" else "thinking"
        return self.address | {"delta": {"type": f"{name}_delta", name: text}}

    def item(self, text: str) -> Json:
        field = "summary" if "summary_index" in self.address else "content"
        return inner(self.openers[0], "item") | {"status": "completed", field: [self._part(text)]}

    def closers(self, text: str) -> list[Json]:
        """Those that the caller still lacks."""
        first, *parts = self.openers
        if not self.is_item:
            events = [{"type": "content_block_stop", "index": first.get("index")}]
        else:
            done: Json = {"text": text} | ({"logprobs": []} if self.kind == "content" else {})
            events = [_done(self.address) | done] if self.address else []
            events += [_done(part) | {"part": self._part(text)} for part in parts]
            events.append(_done(first) | {"item": self.item(text)})
        return [event for event in events if event["type"] not in self.closed]

    def _part(self, text: str) -> Json:
        plain: Json = {"type": "output_text", "annotations": []}
        plain = plain if self.kind == "content" else {"type": "reasoning_text"}
        return plain | inner(self.openers[-1], "part") | {"text": text}


class Blocks:
    def __init__(self, *, are_items: bool) -> None:
        self.are_items = are_items
        self.response: Json = {}  # as the Responses API first described it
        self.sequence_number = 0  # of the next event
        self.is_numbered = False
        self._blocks: dict[str, Block] = {}

    def note(self, event: Json, step: Step) -> bool:
        """The caller has been sent this. False if no other attempt could go on from it."""
        if type(number := event.get("sequence_number")) is int:
            self.sequence_number, self.is_numbered = number, True
        self.sequence_number += 1
        block = self._blocks.get(step.key)
        if step.role == "head":
            self.response = self.response or inner(event, "response")
        elif step.role == "opens":
            if step.kind is None or len(self._blocks) >= _MOST_BLOCKS:
                return False
            block = self._blocks.setdefault(step.key, Block(step.kind))
            if len(block.openers) > 1 or block.length:  # an item of several parts
                return False
            block.openers.append(event)
        elif step.role == "text":
            if block is None or block.kind != step.kind:
                return False
            block.address = block.address or {k: event[k] for k in _ADDRESS if k in event}
            block.length += len(step.text)
        elif step.role == "closes" and block is not None:
            block.closed.add(event["type"])
        return step.role not in ("adds", "end")

    def with_texts(self, texts: Mapping[Kind, str]) -> list[tuple[Block, str]]:
        """Each block, and its share of all the text of its kind."""
        starts, found = dict.fromkeys(texts, 0), []
        for block in self._blocks.values():
            start = starts[block.kind]
            starts[block.kind] += block.length
            found.append((block, texts[block.kind][start : start + block.length]))
        return found


def _done(event: Json) -> Json:
    return event | {"type": str(event["type"]).rpartition(".")[0] + ".done"}
