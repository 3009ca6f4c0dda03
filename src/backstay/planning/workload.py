"""The replicas that a trace needs for a first-token objective, by a model of their queue."""

import heapq
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from msgspec import Struct

from backstay.sim.traces import TraceRequest

MOST_REPLICAS = 2**14


class Speed(Struct, frozen=True):
    """One replica's, when it is full."""

    slots: int
    prefill_tokens_per_s: float
    token_gap_s: float


class WorkloadPlan(Struct):
    requests: int
    peak_tokens_per_second: float  # the output asked for in the busiest minute
    first_token_s: float
    target: float
    replicas: int | None  # None if no number of them is enough
    on_time: float  # the share of requests, with that many or else with the most


def plan_workload(
    requests: Sequence[TraceRequest], speed: Speed, first_token_s: float, target: float
) -> WorkloadPlan:
    may_be_late = math.floor(len(requests) * (1 - Fraction(str(target))))

    def is_enough(replicas: int) -> bool:
        return late(requests, speed, replicas, first_token_s, may_be_late) <= may_be_late

    enough = 1
    while enough <= MOST_REPLICAS and not is_enough(enough):
        enough *= 2
    replicas = None
    if enough <= MOST_REPLICAS:
        replicas = bisect_left(range(enough), True, enough // 2 + 1, key=is_enough)
    missed = late(requests, speed, replicas or MOST_REPLICAS, first_token_s)
    minutes = Counter[float]()
    for request in requests:
        minutes[request.time_s // 60] += request.output_tokens
    peak = round(max(minutes.values()) / min(60, max(1, requests[-1].time_s)), 2)
    on_time = 1 - missed / len(requests)
    return WorkloadPlan(len(requests), peak, first_token_s, target, replicas, on_time)


def late(
    requests: Sequence[TraceRequest],
    speed: Speed,
    replicas: int,
    first_token_s: float,
    stop_past: float = math.inf,
) -> int:
    """Each request takes the slot that is free first. A replica reads one prompt at a time."""
    slots = [(0.0, slot) for slot in range(min(replicas * speed.slots, len(requests)))]
    read_until_s = [0.0] * replicas
    count = 0
    for request in requests:
        free_s, slot = slots[0]
        begun_s = max(request.time_s, free_s, read_until_s[slot % replicas])
        read_s = begun_s + request.input_tokens / speed.prefill_tokens_per_s
        read_until_s[slot % replicas] = read_s
        heapq.heapreplace(slots, (read_s + request.output_tokens * speed.token_gap_s, slot))
        count += read_s + speed.token_gap_s - request.time_s > first_token_s
        if count > stop_past:
            break
    return count
