"""Runs a drill on a live staging gateway, which injects the fault into its own connections."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from backstay.config.drills import DrillName
from backstay.config.schema import Replica
from backstay.drills.callers import ANSWER_TOKENS, Callers
from backstay.drills.domains import each_alone, losable
from backstay.drills.finding import (
    CALM_S,
    LAST_ANSWERS_S,
    Finding,
    NotApplicable,
    Unfit,
    is_out,
    judge,
    until,
    watch,
)
from backstay.drills.layout import SHORT_WORDS, Route
from backstay.gateway.upstream import Pool
from backstay.records.drill import LONGEST_INJECTION_S, DrillResult, InjectedFault, Injection
from backstay.records.problem import Problem
from backstay.records.status import DomainKind, GatewayStatus

_FAULTS: dict[DrillName, tuple[InjectedFault, DomainKind | None]] = {
    "replica-kill": ("kill", None),
    "replica-hang": ("hang", None),
    "node-loss": ("kill", "node"),
    "zone-loss": ("kill", "zone"),
    "region-loss": ("hang", "region"),
}
_PER_SECOND = 4
_POLL_S = 0.2
_WARM_S = 2.0
_MEND_S = 60.0  # for replicas to come back from the drill before
_SPARE_S = CALM_S + LAST_ANSWERS_S + 2


@dataclass(frozen=True)
class Staging:
    url: str
    key: str  # a tenant's, or empty
    status: Callable[[], Awaitable[GatewayStatus]]
    inject: Callable[[Injection], Awaitable[GatewayStatus]]


async def run_on_staging(
    name: DrillName, target: Staging, limit_s: float, load: float | None = None
) -> DrillResult:
    """Raises what the target's calls do."""
    if limit_s + _SPARE_S > LONGEST_INJECTION_S:
        most_s = LONGEST_INJECTION_S - _SPARE_S
        raise Problem(f"a staging drill's recovery time is at most {most_s:g} s; lower it")
    run = _Run(target, limit_s, load)
    try:
        finding = await run.play(name)
    except NotApplicable as lack:
        return DrillResult(time.time(), name, "staging", None, summary=str(lack))
    except Unfit as fault:
        finding = Finding("no fault was injected", failures=[str(fault)])
    return judge(name, "staging", finding, run.callers, limit_s)


class _Run:
    _gateway: GatewayStatus

    def __init__(self, target: Staging, limit_s: float, load: float | None) -> None:
        self._target, self._limit_s, self._load = target, limit_s, load
        self._mark = secrets.token_hex(16)
        self.callers = Callers(Pool(Replica(url=target.url)), target.key, self._mark)

    async def play(self, name: DrillName) -> Finding:
        if name not in _FAULTS:
            raise NotApplicable("it runs only on a simulated fleet")
        fault, kind = _FAULTS[name]
        replicas = {replica.name: replica for replica in (await self._target.status()).replicas}
        groups = losable(replicas, kind) if kind else each_alone(replicas)
        self._gateway = await self._target.inject(Injection(self._mark, 2 * _MEND_S))
        polling = asyncio.create_task(self._poll())
        playing = asyncio.create_task(self._break(fault, groups, "" if kind else "replica "))
        try:
            done, _ = await asyncio.wait([polling, playing], return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            polling.cancel()
            playing.cancel()
            await self.callers.stop()
            with contextlib.suppress(Exception):  # the fault expires anyway
                await self._target.inject(Injection(self._mark, 0))

    async def _poll(self) -> Finding:
        """It ends only if the gateway has ended the drill."""
        while (drill := self._gateway.drill) and not drill.stopped:
            await asyncio.sleep(_POLL_S)
            self._gateway = await self._target.status()
        why = drill.stopped if drill else "it was reloaded or restarted"
        return Finding("the gateway stopped the drill", failures=[why])

    async def _break(
        self, fault: InjectedFault, groups: dict[str, list[str]], noun: str
    ) -> Finding:
        await self._warm_up()

        def streams(group: str) -> int:
            replicas = self._gateway.replicas
            return sum(r.requests_in_flight for r in replicas if r.name in groups[group])

        lost = max(groups, key=streams)
        order = Injection(self._mark, self._limit_s + _SPARE_S, fault, groups[lost])
        self._gateway = await self._target.inject(order)

        def is_found() -> bool:
            return all(is_out(r) for r in self._gateway.replicas if r.name in groups[lost])

        how = "was cut off" if fault == "kill" else "fell silent"
        finding = Finding(f"{noun}{lost!r} {how}" if noun else f"{lost} {how}")
        await watch(finding, self.callers, is_found, self._limit_s, whole=bool(self._load))
        await self.callers.finish(LAST_ANSWERS_S)
        return finding

    async def _warm_up(self) -> None:
        if not await until(lambda: not any(map(is_out, self._gateway.replicas)), _MEND_S):
            raise Unfit("a replica is already out; see `backstay status`")
        served = (model for replica in self._gateway.replicas for model in replica.models)
        names = dict.fromkeys(model.name for model in served if not model.parent)
        routes = [Route(name, SHORT_WORDS, frozenset()) for name in names]
        faults = [await self.callers.learn([route], ANSWER_TOKENS) for route in routes[:8]]
        # A model that cannot chat, or that the key may not use, is left out.
        routes = [route for route, fault in zip(routes, faults, strict=False) if not fault]
        if not routes:
            cause = faults[0] if faults else "no model"
            raise Unfit(f"a request failed before any fault ({cause}); check the URL and the key")
        self.callers.begin(routes, self._load or _PER_SECOND, ANSWER_TOKENS)
        await asyncio.sleep(_WARM_S)
        # Callers who go elsewhere would feel no fault, and every drill would pass.
        if not ((drill := (await self._target.status()).drill) and drill.requests):
            raise Unfit(
                "no request reached the admin port's gateway; give --staging that gateway's URL"
            )
