"""The simulated model: which token comes next.

The candidates for a token, and the place where an answer ends, depend only on the text so far.
So a continuation from the right text goes on as the uncut answer would, and one that lost or
repeated a single character does not. A grammar (a schema or a tool's arguments) knows nothing
of the text before it and always starts from its root.
"""

import json
import math
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from backstay.sim.instances import make_instance
from backstay.sim.template import ANSWER_START
from backstay.sim.tokenizer import CALL_START, THINK_END, THINK_START, TURN_END, split, utf8
from backstay.sim.vocabulary import IN_LINE, LINE_STARTS, OPENER, SPOKEN

MAX_TOP_LOGPROBS = 20
_SAMPLED_RANKS = 4
# In logits: the best token leads by up to the first, and the rest fall by the second.
_MAX_LEAD = 3.0
_FALL = 1.5
_PREAMBLE_TOKENS = 6
_GARBAGE = "!"


class Kind(Enum):
    CONTENT = auto()
    REASONING = auto()
    CALL = auto()
    ARGUMENTS = auto()
    MARKER = auto()
    END = auto()


class Token(NamedTuple):
    kind: Kind
    text: str
    logprob: float | None = 0.0
    top: tuple[tuple[str, float | None], ...] = ()


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class Style:
    """What shapes an answer, apart from its prompt."""

    weights: str = ""
    answer_tokens: int
    reasoning_tokens: int = 0
    temperature: float = 0
    min_tokens: float = 0
    top_logprobs: int = 0
    schema: dict[str, Any] | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False


def _mix(value: int) -> int:
    value = (value ^ value >> 31) * 0x9E3779B97F4A7C15 & 2**64 - 1
    value = (value ^ value >> 29) * 0xBF58476D1CE4E5B9 & 2**64 - 1
    return value ^ value >> 32


def _answer_start(text: str) -> tuple[int, bool]:
    """Where the answer under way begins, and whether it is a chat turn."""
    turn = text.rfind(ANSWER_START)
    if turn >= 0 and text.find(TURN_END, turn) < 0:
        return turn + len(ANSWER_START), True
    opener = text.rfind(OPENER)
    if opener >= 0 and SPOKEN.issuperset(split(text[opener:])):
        return opener, False
    return len(text), False


class Writer:
    def __init__(self, prompt: str, style: Style, seed: int | None = None) -> None:
        self._style = style
        self._rng = random.Random(seed) if style.temperature else None
        self._crc, self._size = zlib.crc32(utf8(style.weights)), 0
        self._written = 0
        self._fault, self._drift = "", 0.0
        self.may_call = bool(style.tools)
        self.tool_name = ""
        start, in_chat = _answer_start(prompt)
        self._read(prompt[:start])
        turn_key = self._key()
        self._read(prompt[start:])
        self._at_line_start = prompt.endswith(("\n", THINK_START, THINK_END))
        self._tokens = self._write(prompt[start:], in_chat, turn_key)

    def next(self, fault: str = "", drift: float = 0) -> Token:
        """`fault` may be `wrong` or `garbage`. `drift` is the rounding noise of a busy batch."""
        self._fault, self._drift = fault, drift
        token = next(self._tokens)
        if fault == "garbage" and token.kind is not Kind.END:
            token = Token(Kind.CONTENT, _GARBAGE, None, ((_GARBAGE, None),))
        self._written += 1
        self._read(token.text)
        self._at_line_start = token.kind is Kind.MARKER or token.text.endswith("\n")
        return token

    def _read(self, text: str) -> None:
        data = utf8(text)
        self._crc = zlib.crc32(data, self._crc)
        self._size += len(data)

    def _key(self) -> int:
        return _mix(self._size << 33 | self._crc << 1 | (self._fault == "wrong"))

    def _write(self, said: str, in_chat: bool, turn_key: int) -> Iterator[Token]:
        style = self._style
        scale = 0.75 + turn_key % 1024 / 2046
        if in_chat and style.reasoning_tokens and not said:
            yield Token(Kind.MARKER, THINK_START)
            said = THINK_START
        if said.startswith(THINK_START):
            thought, closed, said = said.removeprefix(THINK_START).partition(THINK_END)
            if not closed:
                for _ in range(len(split(thought)), round(style.reasoning_tokens * scale)):
                    yield self._word(Kind.REASONING)
                yield Token(Kind.MARKER, THINK_END)
        position = len(split(said))
        if style.tools:
            chatty = not style.must_call and turn_key >> 10 & 1
            for _ in range(position, _PREAMBLE_TOKENS if chatty else 0):
                yield self._word(Kind.CONTENT)
            tool = style.tools[self._key() % len(style.tools)]
            self.tool_name = tool.name
            yield Token(Kind.CALL, CALL_START)
            yield from self._json(Kind.ARGUMENTS, tool.parameters)
        elif style.schema is not None:
            yield from self._json(Kind.CONTENT, style.schema)
        else:
            if not in_chat and not said:
                yield Token(Kind.CONTENT, OPENER)
                position = 1
            length = round(style.answer_tokens * scale)
            while position < length or self._written < style.min_tokens:
                position += 1
                yield self._word(Kind.CONTENT)
        yield Token(Kind.END, TURN_END)

    def _json(self, kind: Kind, schema: dict[str, Any]) -> Iterator[Token]:
        rng = random.Random(self._key() ^ (self._rng.getrandbits(64) if self._rng else 0))
        for text in split(json.dumps(make_instance(schema, rng), ensure_ascii=False)):
            logprob = -(self._key() % 1000) / 2000
            yield Token(kind, text, logprob, ((text, logprob),))

    def _word(self, kind: Kind) -> Token:
        key = self._key()
        pool = LINE_STARTS if self._at_line_start else IN_LINE
        first, stride = key % len(pool), 1 + (key >> 16) % (len(pool) // MAX_TOP_LOGPROBS)
        lead = (key >> 32) / 2**32 * _MAX_LEAD
        if self._drift:
            lead += random.uniform(-2, 2) * self._drift
        # Drift changes the text only at a near-tie, by swapping the best two.
        swapped, lead = lead < 0, abs(lead)
        best = -math.log(1 + math.exp(-lead) / (1 - math.exp(-_FALL)))

        def candidate(rank: int) -> tuple[str, float]:
            place = rank ^ 1 if swapped and rank < 2 else rank
            behind = lead + (rank - 1) * _FALL if rank else 0
            return pool[(first + place * stride) % len(pool)], best - behind

        rank = 0
        if self._rng:
            logits = (0, *(-lead - n * _FALL for n in range(_SAMPLED_RANKS - 1)))
            odds = [math.exp(logit / self._style.temperature) for logit in logits]
            rank = self._rng.choices(range(_SAMPLED_RANKS), odds)[0]
        return Token(kind, *candidate(rank), tuple(map(candidate, range(self._style.top_logprobs))))
