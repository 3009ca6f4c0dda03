"""What a replay has seen so far, in memory that does not grow with its length."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

MAX_CODES = 32

_FLOOR_S = 1e-6
_STEP = math.log(1.01)


class Percentiles(Struct):
    count: int
    p50: float | None
    p90: float | None
    p99: float | None
    max: float | None


class ReplayReport(Struct):
    """`sent` is the sum of the five counts after it. `None` means unknown."""

    sent: int
    completed: int
    refused: int
    broken: int
    cancelled: int
    in_flight: int
    refused_by_code: dict[str, int]
    broken_by_cause: dict[str, int]
    elapsed_s: float
    first_token_s: Percentiles
    token_gap_s: Percentiles
    total_s: Percentiles
    sender_lag_s: Percentiles
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    cached_share: float | None


class Durations:
    """Counts in buckets 1% wide, so a percentile is at most 1% too high."""

    def __init__(self) -> None:
        self._buckets: Counter[int] = Counter()
        self._max_s = 0.0

    def add(self, duration_s: float) -> None:
        self._buckets[math.ceil(math.log(max(duration_s / _FLOOR_S, 1)) / _STEP)] += 1
        self._max_s = max(self._max_s, duration_s)

    def percentiles(self) -> Percentiles:
        count = self._buckets.total()
        return Percentiles(count, *(self._at(count * p / 100) for p in (50, 90, 99, 100)))

    def _at(self, rank: float) -> float | None:
        below = 0
        for bucket in sorted(self._buckets):
            below += self._buckets[bucket]
            if below >= rank:
                return round(min(_FLOOR_S * math.exp(bucket * _STEP), self._max_s), 6)
        return None


@dataclass
class Tally:
    """Hand one to `replay`, and read its counts or its `report()` at any time."""

    sent: int = 0
    completed: int = 0
    cancelled: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    broken: Counter[str] = field(default_factory=Counter)
    first_token: Durations = field(default_factory=Durations)
    token_gap: Durations = field(default_factory=Durations)
    total: Durations = field(default_factory=Durations)
    sender_lag: Durations = field(default_factory=Durations)
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    started_s: float | None = None  # both on the monotonic clock
    ended_s: float | None = None

    @property
    def in_flight(self) -> int:
        ended = self.completed + self.cancelled + self.refused.total() + self.broken.total()
        return self.sent - ended

    def add_refusal(self, code: str) -> None:
        _count(self.refused, code)

    def add_break(self, cause: str) -> None:
        _count(self.broken, cause)

    def add_usage(self, input_tokens: int, output_tokens: int, cached_tokens: int | None) -> None:
        self.input_tokens = (self.input_tokens or 0) + input_tokens
        self.output_tokens = (self.output_tokens or 0) + output_tokens
        if cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + cached_tokens

    def report(self) -> ReplayReport:
        now_s = self.ended_s or time.monotonic()
        cached_share = None
        if self.cached_tokens is not None and self.input_tokens:
            cached_share = round(self.cached_tokens / self.input_tokens, 4)
        return ReplayReport(
            sent=self.sent,
            completed=self.completed,
            refused=self.refused.total(),
            broken=self.broken.total(),
            cancelled=self.cancelled,
            in_flight=self.in_flight,
            refused_by_code=dict(self.refused.most_common()),
            broken_by_cause=dict(self.broken.most_common()),
            elapsed_s=round(now_s - (self.started_s or now_s), 3),
            first_token_s=self.first_token.percentiles(),
            token_gap_s=self.token_gap.percentiles(),
            total_s=self.total.percentiles(),
            sender_lag_s=self.sender_lag.percentiles(),
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cached_tokens=self.cached_tokens,
            cached_share=cached_share,
        )


def _count(counts: Counter[str], code: str) -> None:
    counts[code if code in counts or len(counts) < MAX_CODES else "other"] += 1
