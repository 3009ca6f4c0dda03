"""One choice of an answer: its tokens so far, cut off by its limit and its stop strings."""

import secrets
from typing import NamedTuple

from backstay.sim.language import Kind, Token, Writer
from backstay.sim.scheduler import Sequence

NORMAL_FINISHES = ("stop", "length", "tool_calls")


class Delta(NamedTuple):
    """What one step adds. `text` lags behind `token` while it may be part of a stop string."""

    kind: Kind
    text: str
    token: Token | None


class Choice:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        writer: Writer,
        *,
        max_tokens: int,
        stops: tuple[str, ...] = (),
        raw: bool = False,
    ) -> None:
        """A `raw` choice has no parser behind it: reasoning and its markers are content."""
        self.index = index
        self.sequence = sequence
        self.writer = writer
        self.prompt_tokens = sequence.prompt_tokens
        self.tokens: list[Token] = []
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self.call_id = ""
        self._texts: dict[Kind, list[str]] = {}
        self._max_tokens = max_tokens
        self._stops = stops
        self._raw = raw
        self._held = ""

    def text(self, kind: Kind) -> str:
        return "".join(self._texts.get(kind, ()))

    def advance(self, fault: str = "", drift: float = 0) -> Delta:
        token = self.writer.next(fault, drift)
        self.tokens.append(token)
        self.sequence.tokens.append(token.text)
        kind, text = token.kind, token.text
        if kind is Kind.END:
            self.finish_reason = "tool_calls" if self.call_id else "stop"
        elif len(self.tokens) >= self._max_tokens:
            self.finish_reason = "length"

        if kind is Kind.END:
            kind, text = Kind.CONTENT, ""
        elif self._raw:
            kind = Kind.CONTENT
        elif kind is Kind.MARKER:
            text = ""
        elif kind is Kind.CALL:
            text, self.call_id = "", f"call_{secrets.token_hex(12)}"
        if kind is Kind.CONTENT and self._stops:
            text = self._before_stop(text)
        self._texts.setdefault(kind, []).append(text)
        return Delta(kind, text, token)

    def _before_stop(self, text: str) -> str:
        text = self._held + text
        if found := [(text.find(stop), stop) for stop in self._stops if stop in text]:
            end, self.stop_string = min(found)
            self.finish_reason = "stop"
            return text[:end]
        end = len(text)
        # Text held back before a finish or a tool call would never be sent.
        if not self.finish_reason and not self.writer.may_call:
            starts = (i for i in range(end) if any(s.startswith(text[i:]) for s in self._stops))
            end = next(starts, end)
        self._held = text[end:]
        return text[:end]
