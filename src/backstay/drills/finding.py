"""Watches callers through a fault, and turns what they saw into a result."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from backstay.drills.callers import Callers
from backstay.policy import canary_idling
from backstay.records.drill import DrillResult, Target
from backstay.records.status import ReplicaStatus

CALM_S = 3.0  # with no trouble, after which callers have recovered
LAST_ANSWERS_S = 10.0
_STEP_S = 0.05


class NotApplicable(Exception):
    """The message says what the layout lacks."""


class Unfit(Exception):
    """The fleet failed before any fault. The message says how."""


@dataclass
class Finding:
    summary: str
    detect_s: float | None = None
    recover_s: float | None = None
    failures: list[str] = field(default_factory=list)
    excused: str = ""  # a cause of lost answers that no setting could prevent


def now() -> float:
    return asyncio.get_running_loop().time()


async def until(condition: Callable[[], object], patience_s: float) -> bool:
    until_s = now() + patience_s
    while not condition():
        if now() >= until_s:
            return False
        await asyncio.sleep(_STEP_S)
    return True


def is_out(replica: ReplicaStatus) -> bool:
    is_excluded = bool(replica.exclusions.keys() - {canary_idling.SOURCE})
    return is_excluded or replica.state != "ready" or replica.breaker == "open"


async def watch(
    finding: Finding, callers: Callers, is_found: Callable[[], bool], limit_s: float, *, whole: bool
) -> None:
    """From a fault that has just begun, until it was found and callers are calm again.

    `whole` watches for all of `limit_s`, as a fleet a little too small is slow to show its queue.
    """
    began_s = now()

    def is_over() -> bool:
        if finding.detect_s is None and is_found():
            finding.detect_s = now() - began_s
        if finding.detect_s is None:
            return False
        least_s = limit_s if whole else finding.detect_s
        return now() - max(began_s + least_s, callers.troubled_s) >= CALM_S

    is_calm = await until(is_over, limit_s + CALM_S + 2 * _STEP_S)
    if finding.detect_s is None:
        finding.failures.append(f"the fault was not found within {limit_s:g} s")
    if is_calm or callers.troubled_s - began_s <= limit_s:
        finding.recover_s = max(0.0, callers.troubled_s - began_s)
    else:
        finding.failures.append(f"callers still felt it after {limit_s:g} s")


def judge(
    name: str, target: Target, finding: Finding, callers: Callers, limit_s: float
) -> DrillResult:
    failures = list(finding.failures)
    if lost := {why: n for why, n in callers.lost.most_common() if why != finding.excused}:
        causes = ", ".join(f"{n} x {why}" for why, n in lost.items())
        failures.insert(0, f"answers were lost ({causes})")
    if finding.recover_s is not None and finding.recover_s > limit_s:
        failures.append(f"callers still felt it after {limit_s:g} s")
    return DrillResult(
        time_s=time.time(),
        name=name,
        target=target,
        passed=not failures,
        answers=callers.answers,
        answers_lost=callers.lost.total(),
        detect_s=_rounded(finding.detect_s),
        recover_s=_rounded(finding.recover_s),
        duration_s=round(now() - callers.began_s, 3),
        summary=finding.summary,
        failures=failures,
    )


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)
