"""The drills in which replicas fail or restart."""

import itertools
from collections.abc import Iterable

from backstay.drills.callers import WRONG
from backstay.drills.domains import each_alone, losable
from backstay.drills.finding import CALM_S, Finding, now, until
from backstay.drills.stage import Stage
from backstay.records.advice import Advice, Drain
from backstay.records.status import DomainKind

_SLOWNESS = 25
_MOST_UPGRADED = 8
_BUSY_WITHIN_S = 5.0


async def replica_kill(stage: Stage) -> Finding:
    name = await _one_replica(stage)
    await stage.engines[name].kill()
    return await stage.watch(f"replica {name!r} was killed", [name])


async def replica_hang(stage: Stage) -> Finding:
    name = await _one_replica(stage)
    stage.engines[name].set_fault("livelock")
    return await stage.watch(f"replica {name!r} made no tokens, but passed health checks", [name])


async def replica_slow(stage: Stage) -> Finding:
    name = await _one_replica(stage)
    stage.engines[name].set_fault("slow", factor=_SLOWNESS)
    return await stage.watch(f"replica {name!r} ran {_SLOWNESS} times slower", [name])


async def wrong_answers(stage: Stage) -> Finding:
    name = await _one_replica(stage)
    stage.engines[name].set_fault("wrong")
    finding = await stage.watch(f"replica {name!r} gave fluent, wrong answers", [name])
    finding.excused = WRONG  # nothing shows them until its next canary
    return finding


async def domain_loss(kind: DomainKind, stage: Stage) -> Finding:
    domains = losable(stage.layout.replicas, kind)
    lost = await _worst(stage, domains)
    for name in domains[lost]:
        if kind == "region":  # a cut link sends no resets
            stage.engines[name].set_fault("hang")
        else:
            await stage.engines[name].kill()
    how = "fell silent" if kind == "region" else "was killed"
    return await stage.watch(f"{lost} {how}, with {len(domains[lost])} replica(s)", domains[lost])


async def rolling_upgrade(stage: Stage) -> Finding:
    layout = stage.layout
    alone = each_alone(layout.replicas)
    await stage.warm_up()
    names = sorted(alone, key=lambda name: layout.left_after([name]))[:_MOST_UPGRADED]
    finding = Finding(f"{len(names)} replicas were drained and restarted in turn")
    numbers, longest_s = itertools.count(1), 0.0
    for name in names:
        began_s = now()
        stage.gateway.advise(Advice(next(numbers), {name: Drain(0)}))
        failure = await _restart(stage, name)
        stage.gateway.advise(Advice(next(numbers)))
        if not failure and not await until(
            lambda: now() - stage.callers.troubled_s >= CALM_S, stage.limit_s + CALM_S
        ):
            failure = f"callers still felt the restart of {name!r} after {stage.limit_s:g} s"
        if failure:
            finding.failures.append(failure)
            return finding
        longest_s = max(longest_s, stage.callers.troubled_s - began_s)
    finding.recover_s = longest_s
    return finding


async def _restart(stage: Stage, name: str) -> str:
    """Returns what went wrong."""
    engine, limit_s = stage.engines[name], stage.limit_s
    if not await until(lambda: not stage.replicas()[name].requests_in_flight, limit_s):
        return f"replica {name!r} still had requests {limit_s:g} s after it was drained"
    await engine.stop()
    await until(lambda: stage.replicas()[name].state != "ready", limit_s)
    await engine.start()
    if not await until(lambda: stage.replicas()[name].state == "ready", limit_s):
        return f"replica {name!r} was not seen to be ready {limit_s:g} s after its restart"
    return ""


async def _one_replica(stage: Stage) -> str:
    return await _worst(stage, each_alone(stage.layout.replicas))


async def _worst(stage: Stage, groups: dict[str, list[str]]) -> str:
    """Warm up, and choose: one that leaves requests nowhere to go, else the largest or busiest."""
    await stage.warm_up()

    def streams(names: Iterable[str]) -> int:
        return sum(stage.engines[name].stats().running for name in names)

    def harm(group: str) -> tuple[int, int]:
        left = stage.layout.left_after(groups[group])
        return -(left if stage.load else min(left, 1)), streams(groups[group])

    await until(lambda: streams(groups[max(groups, key=harm)]), _BUSY_WITHIN_S)
    return max(groups, key=harm)
