"""Joins a new attempt's events onto a stream that another attempt began.

The caller sees one id and one role, and no text twice. A continuation goes on from the text that
was sent. A replay starts again, and is let through only once it has repeated that text exactly.
"""

from itertools import takewhile
from typing import Any, Literal

from msgspec import Struct

Kind = Literal["content", "reasoning"]
Place = tuple[int, Kind]  # a choice's index, and which of its texts

KINDS: dict[str, Kind] = {
    "reasoning": "reasoning",
    "reasoning_content": "reasoning",
    "content": "content",
    "text": "content",
}


class Mismatch(Exception):
    """The new attempt is not the same answer."""


def output_of(choice: dict[str, Any]) -> dict[str, Any]:
    """Where a choice keeps its text: a chat's delta, or a completion's choice itself."""
    delta = choice.get("delta")
    return delta if isinstance(delta, dict) else choice


def index_of(choice: dict[str, Any]) -> int:
    index = choice.get("index")
    return index if type(index) is int else 0


def texts_of(output: dict[str, Any]) -> dict[Kind, str]:
    """Some engines give reasoning under both of its names."""
    return {k: text for key, k in KINDS.items() if (text := output.get(key)) and type(text) is str}


def has_more_than_text(choice: dict[str, Any]) -> bool:
    """A tool call, a refusal, a sound, or whatever a later engine adds."""
    delta = choice.get("delta")
    return isinstance(delta, dict) and any(
        value and key != "role" and not (key in KINDS and type(value) is str)
        for key, value in delta.items()
    )


class Seam(Struct):
    identity: dict[str, Any]  # the first event's id and time
    reasoning_key: str = ""  # what the caller has seen reasoning called
    # For a replay.
    repeated: dict[Place, str] = {}  # still to be said again, and skipped
    finished: set[int] = set()  # choices whose finish the caller has
    # For a continuation.
    goes_on_with: Kind | None = None
    may_end_reasoning: bool = False  # since this engine is known to keep it open
    is_trial: bool = False  # which finds that out, and of which nothing is sent
    began_with: Kind | None = None
    whitespace: str = ""  # sent, but trimmed from the continuation's prompt
    tail: str = ""  # the end of the sent text, while a stop string may straddle the seam
    stops: tuple[str, ...] = ()
    earlier_tokens: int = 0
    stopped: str = ""  # by this string
    _withheld: str = ""

    @property
    def is_behind(self) -> bool:
        """Whether a replay has yet to say something that the caller has."""
        return any(index not in self.finished for index, _ in self.repeated)

    @property
    def is_about_reasoning(self) -> bool:
        """Whether it is a trial, or met the text that calls for one."""
        return self.is_trial or (self.goes_on_with, self.began_with) == ("reasoning", "content")

    def mend(self, chunk: dict[str, Any]) -> bool:
        """Change a chunk in place. False if nothing of it is left to send. Raises Mismatch."""
        chunk.update(self.identity)
        chunk.pop("prompt_token_ids", None)
        if isinstance(usage := chunk.get("usage"), dict) and self.earlier_tokens:
            self._mend_usage(usage)
        choices = chunk.get("choices")
        if not choices or not isinstance(choices, list):
            return bool(usage)
        chunk["choices"] = [c for c in choices if isinstance(c, dict) and self._mend_choice(c)]
        return bool(chunk["choices"] or usage)

    def pass_on(self, index: int, texts: dict[Kind, str], *, ends: bool) -> dict[Kind, str]:
        """What is new of each text. `ends` if no more of it follows. Raises Mismatch."""
        texts = {k: self._skip_repeated((index, k), self._join(k, t)) for k, t in texts.items()}
        if self.is_trial:
            if ends or self.began_with:
                raise Mismatch
            return {}
        if self.tail:
            texts["content"] = self._watch_stops(texts.get("content", ""), ends)
        if (ends or texts.get("content")) and any(i == index for i, _ in self.repeated):
            raise Mismatch
        return texts

    def _mend_choice(self, choice: dict[str, Any]) -> bool:
        index, output = index_of(choice), output_of(choice)
        if index in self.finished:
            return False
        output.pop("role", None)
        choice.pop("prompt_token_ids", None)
        ends = bool(choice.get("finish_reason")) or has_more_than_text(choice)
        texts = self.pass_on(index, texts_of(output), ends=ends)
        self._rewrite(output, texts, "content" if output is not choice else "text")
        if self.stopped or self.is_trial:
            return False
        is_silent_token = (choice.get("logprobs") or choice.get("token_ids")) and not texts
        return ends or any(texts.values()) or bool(is_silent_token and not self.repeated)

    def _rewrite(self, output: dict[str, Any], texts: dict[Kind, str], content_key: str) -> None:
        if "content" in texts:
            output[content_key] = texts["content"]
        if "reasoning" in texts:
            keys = {key for key in output if KINDS.get(key) == "reasoning"} | {self.reasoning_key}
            output.update(dict.fromkeys(keys - {""}, texts["reasoning"]))

    def _join(self, kind: Kind, text: str) -> str:
        if kind == self.goes_on_with:
            self.goes_on_with, self.began_with = None, kind
        elif self.goes_on_with is not None:
            if text.isspace():
                return text
            self.began_with = kind
            if not self.may_end_reasoning:
                raise Mismatch  # the template may have closed the reasoning, or opened it anew
            self.goes_on_with, self.whitespace = None, ""
        if not self.whitespace:
            return text
        pairs = zip(self.whitespace, text, strict=False)
        same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        rest, self.whitespace = text[same:], self.whitespace[same:]
        if rest and self.whitespace:  # it chose other spacing, and the caller has had the first
            rest, self.whitespace = rest.lstrip(), ""
        return rest

    def _skip_repeated(self, place: Place, text: str) -> str:
        expected = self.repeated.pop(place, "")
        if not (expected.startswith(text) or text.startswith(expected)):
            raise Mismatch
        if len(text) < len(expected):
            self.repeated[place] = expected[len(text) :]
        return text[len(expected) :]

    def _watch_stops(self, text: str, ends: bool) -> str:
        """The engine looks for stop strings only in its own output, not across the seam."""
        self._withheld += text
        joined = self.tail + self._withheld
        pairs = [(joined[start:], stop) for start in range(len(self.tail)) for stop in self.stops]
        self.stopped = next((stop for rest, stop in pairs if rest.startswith(stop)), "")
        if self.stopped or (not ends and any(stop.startswith(rest) for rest, stop in pairs)):
            return ""
        self.tail = ""
        return self._withheld

    def _mend_usage(self, usage: dict[str, Any]) -> None:
        """The text that was sent is output, although this attempt read it as its prompt."""
        prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if type(prompt) is not int or type(completion) is not int:
            return
        moved = min(self.earlier_tokens, prompt)
        usage.update(prompt_tokens=prompt - moved, completion_tokens=completion + moved)
        details = usage.get("prompt_tokens_details")
        if isinstance(details, dict) and type(details.get("cached_tokens")) is int:
            details["cached_tokens"] = min(details["cached_tokens"], prompt - moved)
