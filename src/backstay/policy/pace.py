"""How quickly a replica makes tokens, and what its peers would manage under the same load."""

from collections.abc import Iterable
from statistics import median_high
from typing import Literal

from msgspec import Struct

# Only like is compared with like: a stream's events, the engine's batches, or whole plain calls.
Measure = Literal["events", "batches", "calls"]

FRESH_S = 60.0
_RECENT = 3
_TOKENS_PER_SLOT = 2000  # this much context weighs on a step like one more request
_SLIGHT_PREFILL_TOKENS = 512
_PREFILL_PER_DECODE = 1 / 50  # a GPU's is nearer 1/200, and a CPU's 1/5
_LEAST_LEFT_TOKENS = 64


class Pace(Struct, frozen=True):
    model: str
    measure: Measure
    s_per_token: float
    slots: int
    tokens: int  # in flight
    prefill_tokens: float  # that it may have been reading meanwhile
    at_s: float
    is_sure: bool = True  # else it may have been idle for part of the time, and so be quicker

    @property
    def load(self) -> float:
        return max(1, self.slots) + self.tokens / _TOKENS_PER_SLOT

    def under(self, other: "Pace") -> float:
        """The worst that this pace could become under the other's load: slower in proportion."""
        reading = (other.prefill_tokens + _SLIGHT_PREFILL_TOKENS) / (
            self.prefill_tokens + _SLIGHT_PREFILL_TOKENS
        )
        return self.s_per_token * max(1, other.load / self.load, reading)


def expected_s(own: Pace, peers: Iterable[Iterable[Pace]]) -> float | None:
    """From each peer's paces, oldest first. Where half of the peers are slow too, it is theirs."""
    each = []
    for paces in peers:
        like = [
            pace.under(own)
            for pace in paces
            if (pace.model, pace.measure) == (own.model, own.measure)
            and own.at_s - pace.at_s <= FRESH_S
        ]
        if like:
            each.append(median_high(like[-_RECENT:]))
    return median_high(each) if each else None


def is_quicker_to_move(
    slowness: float, *, prompt_tokens: int, made: float, kept: float, max_tokens: int | None
) -> bool:
    """`kept` of the `made` tokens need not be made again. Times are in a peer's token gaps.

    An answer with no bound is taken to be about half done.
    """
    left = max(made, _LEAST_LEFT_TOKENS)
    if max_tokens is not None:
        left = min(left, max(0, max_tokens - made))
    return (prompt_tokens + kept) * _PREFILL_PER_DECODE + (made - kept) + left < left * slowness
