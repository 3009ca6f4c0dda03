"""Joins a new attempt's events onto a Messages or Responses stream that another attempt began.

The new attempt's blocks are old ones, which repeat or extend what the caller has, or fresh ones.
Of an old one only new text is sent, in the caller's last block. A fresh one is sent whole, under
the next index, once the caller's blocks have been closed.
"""

from collections.abc import Mapping
from secrets import token_hex

from backstay.wire.blocks import Blocks, Json, Step, framed, inner, step_of
from backstay.wire.seam import Kind, Mismatch, Seam

_MOST_BLOCKS = 4096


class BlockSeam:
    def __init__(self, seam: Seam, sent: Blocks, texts: Mapping[Kind, str]) -> None:
        self._seam = seam
        self._are_items, self._response = sent.are_items, sent.response
        self._number = sent.sequence_number if sent.is_numbered else None
        self._sent = sent.with_texts(texts)
        self._last = self._sent[-1][0] if self._sent else None
        self._added: list[str] = []  # to the last block
        self._is_closed = False
        self._may_join = not seam.repeated
        self._undecided: dict[str, list[Json]] = {}  # opening events, until their first text
        self._old: set[str] = set()
        self._fresh: dict[str, int] = {}  # the caller's index for each
        self._fresh_items: dict[str, Json] = {}

    def mend(self, event: Json) -> list[Json]:
        """What the caller gets in its place. Raises Mismatch."""
        if len(self._undecided) + len(self._old) + len(self._fresh) > _MOST_BLOCKS:
            raise Mismatch
        return self._numbered(self._mend(event, step_of(event)))

    def closing(self, stop: str | None, input_tokens: int, output_tokens: int) -> bytes:
        """The end of an answer that met the string `stop`, or else its limit, at the seam."""
        events = self._close()
        if not self._are_items:
            delta = {
                "stop_reason": "stop_sequence" if stop else "max_tokens",
                "stop_sequence": stop,
            }
            usage: Json = {"output_tokens": output_tokens}
            events += [{"type": "message_delta", "delta": delta, "usage": usage}]
            events += [{"type": "message_stop"}]
        else:
            usage = {
                "input_tokens": input_tokens,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": input_tokens + output_tokens,
            }
            # llama.cpp gives no first event if its first token is part of a character.
            response = self._response or {"id": f"resp_{token_hex(12)}", "object": "response"}
            response = response | {"output": self._items(), "usage": usage}
            response["status"] = "completed" if stop else "incomplete"
            response["incomplete_details"] = None if stop else {"reason": "max_output_tokens"}
            # As vLLM and llama.cpp do. The `openai` client's helper raises without this event.
            events += [{"type": "response.completed", "response": response}]
        return b"".join(map(framed, self._numbered(events)))

    def _mend(self, event: Json, step: Step) -> list[Json]:
        if step.role in ("head", "other"):
            return [event] if step.role == "other" and event else []
        if step.role == "end":
            return self._then([event])
        if step.key in self._fresh:
            return [self._as_fresh(event, step)]
        if step.role == "text":
            return self._mend_text(event, step)
        if step.role == "closes":
            return self._signature(event) if step.key in self._old else []
        if step.role == "opens" and step.kind is not None:
            self._undecided[step.key] = [*self._undecided.get(step.key, ())[:1], event]
            return []
        if step.key in self._old:
            raise Mismatch  # such as a citation, whose place in the text is not the caller's
        return self._begin_fresh(event, step)

    def _mend_text(self, event: Json, step: Step) -> list[Json]:
        seam, kind = self._seam, step.kind
        assert kind is not None
        if not step.text:
            return []
        joins = self._may_join and self._last is not None and kind == self._last.kind
        if joins or step.key in self._old or (0, kind) in seam.repeated:
            self._may_join = False
            self._old.add(step.key)
            return self._extend(seam.pass_on(0, {kind: step.text}, ends=False), event)
        if seam.goes_on_with is not None:
            seam.pass_on(0, {kind: step.text}, ends=False)
            if step.text.isspace():
                return []
        return self._begin_fresh(event, step)

    def _extend(self, texts: dict[Kind, str], like: Json) -> list[Json]:
        events, last = [], self._last
        for kind, text in texts.items():
            if text:
                if last is None or last.kind != kind or last.closed or self._is_closed:
                    raise Mismatch
                self._added.append(text)
                events.append(last.delta(text, like))
        return events

    def _signature(self, event: Json) -> list[Json]:
        last = self._last
        if "signature" not in inner(event, "delta") or last is None or self._is_closed:
            return []
        return [event | last.address] if last.kind == "reasoning" else []

    def _begin_fresh(self, event: Json, step: Step) -> list[Json]:
        self._may_join = False
        self._fresh[step.key] = len(self._sent) + len(self._fresh)
        events = [*self._undecided.pop(step.key, ()), event]
        return self._then([self._as_fresh(each, step) for each in events])

    def _as_fresh(self, event: Json, step: Step) -> Json:
        if item := inner(event, "item"):
            self._fresh_items[step.key] = item
        return event | {k: self._fresh[step.key] for k in ("index", "output_index") if k in event}

    def _then(self, events: list[Json]) -> list[Json]:
        """`events` may follow only once all that the caller has is whole."""
        withheld = self._extend(self._seam.pass_on(0, {}, ends=True), {})
        if self._seam.stopped:
            return []
        closers = self._close()
        if step_of(events[0]).role == "end":
            self._mend_end(events[0])
        return withheld + closers + events

    def _close(self) -> list[Json]:
        if self._is_closed:
            return []
        self._is_closed = True
        if self._added:
            block, text = self._sent.pop()
            self._sent.append((block, text + "".join(self._added)))
        return [event for block, text in self._sent for event in block.closers(text)]

    def _items(self) -> list[Json]:
        return [block.item(text) for block, text in self._sent] + [*self._fresh_items.values()]

    def _mend_end(self, event: Json) -> None:
        if response := inner(event, "response"):
            response |= {k: v for k, v in self._response.items() if k in ("id", "created_at")}
            response["output"] = self._items()
        usage, moved = inner(response or event, "usage"), self._seam.earlier_tokens
        if type(usage.get("output_tokens")) is not int:
            return
        # The text that was sent is output, although this attempt read it as its prompt.
        usage["output_tokens"] += moved
        for name in ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"):
            if type(usage.get(name)) is int:
                usage[name], moved = max(0, usage[name] - moved), max(0, moved - usage[name])
        details = inner(usage, "input_tokens_details")
        if type(details.get("cached_tokens")) is type(usage.get("input_tokens")) is int:
            details["cached_tokens"] = min(details["cached_tokens"], usage["input_tokens"])

    def _numbered(self, events: list[Json]) -> list[Json]:
        for event in events:
            event.pop("sequence_number", None)
            if self._number is not None:
                event["sequence_number"], self._number = self._number, self._number + 1
        return events
