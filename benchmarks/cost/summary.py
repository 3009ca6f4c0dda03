"""Medians, ranges and ratios over runs, and whether they meet the targets."""

import statistics
from dataclasses import dataclass
from typing import Literal

from benchmarks.cost.gateways import RUST_ROUTERS
from benchmarks.cost.runs import Run
from benchmarks.cost.startup import row_names

RATIO_TARGETS = {"1kb": 1.0, "events": 1.2}
MEMORY_TARGET_MB = 100.0


@dataclass(frozen=True)
class Figure:
    median: float | None
    low: float | None
    high: float | None
    counted: int
    """Runs with no error. Only these are in the median and range."""
    runs: int
    behind: int
    """Counted runs in which less than the offered load was served."""


@dataclass(frozen=True)
class Goal:
    scenario: str
    figure: Figure
    at_most: float
    status: Literal["met", "missed", "not shown"]


def _figure(samples: list[tuple[float, bool]], runs: int) -> Figure:
    values = [value for value, _ in samples]
    if not values:
        return Figure(None, None, None, 0, runs, 0)
    behind = sum(late for _, late in samples)
    return Figure(statistics.median(values), min(values), max(values), len(values), runs, behind)


def figure(runs: list[Run], name: str, row: str, scenario: str) -> Figure:
    found = [run[name][scenario] for run in runs]
    samples = [(value, each.behind) for each in found if (value := each.value(row)) is not None]
    return _figure(samples, len(runs))


def ratio(runs: list[Run], name: str, row: str, scenario: str) -> Figure:
    """Each run's figure over that of the cheaper Rust router in the same run."""
    samples = []
    for run in runs:
        ours = run[name][scenario]
        routers = {router: run[router][scenario] for router in RUST_ROUTERS if router in run}
        costs = {router: cost for router, each in routers.items() if (cost := each.value(router))}
        # A router that failed may have been the cheaper one, so that run gives no ratio.
        if (value := ours.value(row)) is not None and costs and len(costs) == len(routers):
            cheaper = min(costs, key=costs.__getitem__)
            samples.append((value / costs[cheaper], ours.behind or routers[cheaper].behind))
    return _figure(samples, len(runs))


def _goal(scenario: str, found: Figure, at_most: float) -> Goal:
    if found.median is not None and found.median > at_most:
        return Goal(scenario, found, at_most, "missed")
    clean = found.counted == found.runs and not found.behind
    return Goal(scenario, found, at_most, "met" if clean else "not shown")


@dataclass(frozen=True)
class Summary:
    figures: dict[str, dict[str, Figure]]
    """By row, then by scenario."""
    routers: list[str]
    ratios: dict[str, dict[str, Figure]]
    """Backstay's rows, against the cheaper of `routers`."""
    goals: list[Goal]


def summarise(runs: list[Run]) -> Summary:
    routers = [name for name in RUST_ROUTERS if name in runs[0]]
    figures, ratios = {}, {}
    for name, scenarios in runs[0].items():
        for row in row_names(name):
            figures[row] = {key: figure(runs, name, row, key) for key in scenarios}
            if routers and name.startswith("backstay"):
                ratios[row] = {key: ratio(runs, name, row, key) for key in scenarios}
    goals = [
        _goal(key, found, RATIO_TARGETS[key])
        for key, found in ratios.get("backstay", {}).items()
        if key in RATIO_TARGETS
    ]
    if memory := figures.get("backstay", {}).get("memory"):
        goals.append(_goal("memory", memory, MEMORY_TARGET_MB))
    return Summary(figures, routers, ratios, goals)
