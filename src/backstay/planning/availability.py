"""Estimates the share of time in which a model's replicas can carry its load, by simulation.

Each replica, node, zone or region that has a rate works and is repaired in turn, for exponential
times. A domain's failure takes all of its replicas at once. A fault trace is replayed on nodes
drawn from it at random, all on its one clock, so faults that came together still do.
"""

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from decimal import Decimal

from msgspec import Struct

from backstay.config.planning import FailureKind
from backstay.planning.fault_trace import FaultTrace, Stretch
from backstay.planning.layout import Member, domains
from backstay.planning.spares import YEAR_S
from backstay.planning.tiers import FailureRate
from backstay.records.problem import Problem

RUNS = 200
_T = 1.972  # Student's, for 95% over that many runs
_LONGEST_RUN_S = 50 * YEAR_S
_LOSSES_PER_RUN = 2_000  # of one replica each; this bounds the work
_MOST_LOSSES_PER_RUN = 100_000  # where a trace sets the run's length

_Group = list[int]  # the members that fail together
_Change = tuple[float, int, _Group]


class Estimate(Struct):
    availability: float
    low: float  # of a 95% interval, for the simulation's own error and not that of its rates
    high: float
    outages_per_year: float
    simulated_years: float


def estimate(
    members: Sequence[Member],
    load: float,
    rates: Sequence[FailureRate],
    trace: FaultTrace | None = None,
    seed: int = 0,
) -> Estimate:
    capacities = [member.capacity for member in members]
    spare = sum(capacities) - Decimal(str(load))
    if spare < 0:
        return Estimate(0, 0, 0, 0, 0)
    failing = [(rate, group) for rate in rates for group in _groups(members, rate.kind)]
    nodes = _groups(members, "node")
    run_s = _run_s(failing, len(nodes), trace)
    draw = random.Random(seed)
    shares, outages = [], 0
    for _ in range(RUNS):
        stretches = [(_failures(rate, run_s, draw), group) for rate, group in failing]
        if trace:
            drawn = zip(draw.sample(range(trace.nodes), len(nodes)), nodes, strict=True)
            stretches += [(iter(trace.down[i]), own) for i, own in drawn if i < len(trace.down)]
        changes = [
            change
            for own, group in stretches
            for from_s, until_s in own
            if from_s < until_s
            for change in ((from_s, 1, group), (until_s, -1, group))
        ]
        short_s, count = _short(changes, capacities, spare)
        shares.append(1 - short_s / run_s)
        outages += count
    mean, all_s = statistics.fmean(shares), RUNS * run_s
    error = _T * statistics.stdev(shares) / math.sqrt(RUNS)
    # The runs' spread says nothing of outages too rare to be seen, so allow for three more.
    repairs_s = [rate.repair_s for rate in rates] + ([_mean_repair_s(trace)] if trace else [])
    unseen = 3 * max(repairs_s) / all_s if outages < 30 else 0
    low, high = max(0, mean - error - unseen), min(1, mean + error)
    return Estimate(mean, low, high, outages / all_s * YEAR_S, all_s / YEAR_S)


def _groups(members: Sequence[Member], kind: FailureKind) -> list[_Group]:
    numbers = {member.name: i for i, member in enumerate(members)}
    if kind == "replica":
        return [[i] for i in numbers.values()]
    return [[numbers[member.name] for member in own] for own in domains(members, kind).values()]


def _run_s(
    failing: Sequence[tuple[FailureRate, _Group]], nodes: int, trace: FaultTrace | None
) -> float:
    per_s = sum(len(group) / (rate.mtbf_s + rate.repair_s) for rate, group in failing)
    if trace is None:
        return min(_LONGEST_RUN_S, _LOSSES_PER_RUN / per_s)
    if nodes > trace.nodes:
        cause = f"the layout has {nodes} nodes and the trace only {trace.nodes}"
        raise Problem(f"{cause}; count those that never failed with --trace-nodes")
    if per_s * trace.duration_s > _MOST_LOSSES_PER_RUN:
        raise Problem("failures come too often to simulate for the whole trace; check each mtbf")
    return trace.duration_s


def _mean_repair_s(trace: FaultTrace) -> float:
    return statistics.fmean(until_s - from_s for own in trace.down for from_s, until_s in own)


def _failures(rate: FailureRate, run_s: float, draw: random.Random) -> Iterator[Stretch]:
    """It starts down as often as it is down in the long run, so a short run has no bias."""
    is_down = draw.random() < rate.repair_s / (rate.mtbf_s + rate.repair_s)
    from_s = 0.0 if is_down else draw.expovariate(1 / rate.mtbf_s)
    while from_s < run_s:
        until_s = from_s + draw.expovariate(1 / rate.repair_s)
        yield from_s, min(until_s, run_s)
        from_s = until_s + draw.expovariate(1 / rate.mtbf_s)


def _short(changes: list[_Change], capacities: list[Decimal], spare: Decimal) -> tuple[float, int]:
    """For how long more than the spare capacity was lost, and how many times that began."""
    changes.sort(key=lambda change: change[0])
    faults = [0] * len(capacities)
    short_s = last_s = 0.0
    count = 0
    for at_s, step, group in changes:
        if was_short := spare < 0:
            short_s += at_s - last_s
        for i in group:
            faults[i] += step
            if faults[i] == (step > 0):
                spare -= step * capacities[i]
        count += spare < 0 and not was_short
        last_s = at_s
    return short_s, count
