"""What the charts know of one step of time, and how records and statuses add up to that."""

import math
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate
from statistics import fmean

from msgspec import Struct, field

from backstay.records.request import Batch, RequestRecord
from backstay.records.status import ReplicaStatus

STEP_S = 3
FLEET = ""  # in place of a model's name
_RATIO = 1.1  # between bounds, so that a bucket's middle is within 5% of all that it holds
_TIMES_S = tuple(1e-4 * _RATIO**power for power in range(183))  # to about an hour
_PROMPT_TOKENS = tuple(2**power for power in range(4, 32))
_LONGEST_BATCH_S = 3600


class Buckets:
    """Counts under bounds that its user knows. It is only as long as its largest value needs."""

    __slots__ = ("counts",)

    def __init__(self) -> None:
        self.counts = array("I")

    def count(self, bounds: tuple[float, ...], values: Iterable[float]) -> None:
        last = len(bounds) - 1
        self._add(Counter([bisect_left(bounds, value, 0, last) for value in values]).items())

    def merge(self, other: "Buckets") -> None:
        if other.counts:
            self._add([pair for pair in enumerate(other.counts) if pair[1]])

    def quantile_s(self, share: float) -> float | None:
        if not self.counts:
            return None
        below = list(accumulate(self.counts))
        return _TIMES_S[bisect_left(below, share * below[-1])] / math.sqrt(_RATIO)

    def sizes(self) -> list[tuple[int, int]]:
        """Each bound in tokens, and how many prompts are under it and over the one before."""
        return list(zip(_PROMPT_TOKENS, self.counts, strict=False))

    def _add(self, pairs: Iterable[tuple[int, int]]) -> None:
        for index, count in pairs:
            if index >= len(self.counts):
                self.counts.extend([0] * (index + 1 - len(self.counts)))
            self.counts[index] += count


class Ratio(Struct, gc=False):
    part: float = 0.0
    whole: float = 0.0

    def add(self, part: float, whole: float = 1.0) -> None:
        self.part += part
        self.whole += whole

    @property
    def value(self) -> float | None:
        return self.part / self.whole if self.whole else None


class Step(Struct, gc=False):
    seen_s: float = 0.0  # how much of it the journal vouches for; only the fleet's has this
    requests: int = 0
    bad: int = 0
    output_tokens: int = 0
    first_token: Buckets = field(default_factory=Buckets)
    token_gap: Buckets = field(default_factory=Buckets)
    prompts: Buckets = field(default_factory=Buckets)
    refusals: dict[str, int] = {}  # by the gateway's own error codes
    cached: Ratio = field(default_factory=Ratio)  # as answers said
    engine_cached: Ratio = field(default_factory=Ratio)  # by the engines' counters
    queued: Ratio = field(default_factory=Ratio)
    batch_size: Ratio = field(default_factory=Ratio)
    kv_use: Ratio = field(default_factory=Ratio)

    def merge(self, other: "Step") -> None:
        self.seen_s += other.seen_s
        self.requests += other.requests
        self.bad += other.bad
        self.output_tokens += other.output_tokens
        self.first_token.merge(other.first_token)
        self.token_gap.merge(other.token_gap)
        self.prompts.merge(other.prompts)
        for reason, count in other.refusals.items():
            self.refusals[reason] = self.refusals.get(reason, 0) + count
        for name in ("cached", "engine_cached", "queued", "batch_size", "kv_use"):
            theirs = getattr(other, name)
            getattr(self, name).add(theirs.part, theirs.whole)


def of_batches(batches: list[Batch]) -> dict[tuple[str, int], Step]:
    """By model and the step's start. The fleet's steps hold every model's."""
    grouped: dict[tuple[str, float], list[RequestRecord]] = defaultdict(list)
    found: dict[tuple[str, int], Step] = defaultdict(Step)
    for batch in batches:
        for record in batch.records:
            grouped[record.model, (record.time_s + record.duration_s) // STEP_S].append(record)
        from_s = max(batch.from_s, batch.until_s - _LONGEST_BATCH_S)
        for at_s in range(int(from_s // STEP_S) * STEP_S, math.ceil(batch.until_s), STEP_S):
            found[FLEET, at_s].seen_s += min(batch.until_s, at_s + STEP_S) - max(from_s, at_s)
    for (model, number), records in grouped.items():
        at_s, step = int(number) * STEP_S, _of_records(records)
        found[FLEET, at_s].merge(step)
        if model != FLEET:
            found[model, at_s] = step
    return found


def of_load(queued: int, ready: list[ReplicaStatus], lookups: dict[str, Ratio]) -> Step:
    """`lookups` are each replica's in its prefix cache, since the last status."""
    step, loads = Step(), [replica.load for replica in ready]
    step.queued.add(queued + sum(load.waiting or 0 for load in loads))
    if running := [load.running for load in loads if load.running is not None]:
        step.batch_size.add(fmean(running))
    if kv_uses := [load.kv_use for load in loads if load.kv_use is not None]:
        step.kv_use.add(fmean(kv_uses))
    for replica in ready:
        if own := lookups.get(replica.name):
            step.engine_cached.add(own.part, own.whole)
    return step


def _of_records(records: list[RequestRecord]) -> Step:
    step, first_tokens_s, gaps_s = Step(requests=len(records)), [], []
    for record in records:
        if record.outcome == "bad":
            step.bad += 1
        elif record.first_token_s is not None and record.outcome == "good":
            first_tokens_s.append(record.first_token_s)
            if (gap_s := record.token_gap_s) is not None:
                gaps_s.append(gap_s)
        if record.attempts:
            step.output_tokens += record.output_tokens
            if record.cached_tokens is not None:
                step.cached.add(record.cached_tokens, record.input_tokens)
        elif record.status >= 400 and record.status != 499:
            step.refusals[record.reason] = step.refusals.get(record.reason, 0) + 1
    step.first_token.count(_TIMES_S, first_tokens_s)
    step.token_gap.count(_TIMES_S, gaps_s)
    step.prompts.count(_PROMPT_TOKENS, [r.input_tokens for r in records if r.input_tokens])
    return step
