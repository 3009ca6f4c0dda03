"""A drill's faults on a staging gateway, which lift when time is up or the budget burns."""

import asyncio
import logging
import time

from backstay.config.slo import DEFAULT
from backstay.gateway.traffic import Traffic
from backstay.gateway.upstream import Pool
from backstay.records.drill import LONGEST_INJECTION_S, Injection, RunningDrill
from backstay.records.request import OVER_QUOTA, RequestRecord

_MOST_BURN = 10  # times the share of requests that may be bad
_LEAST_BAD = 5

log = logging.getLogger("backstay.gateway")


class Injections:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._record = traffic.record
        self._pools: list[Pool] = []
        self._timer: asyncio.TimerHandle | None = None
        self._eligible = self._bad = 0
        self.running: RunningDrill | None = None

    def take(self, order: Injection) -> None:
        """One drill at a time. The status shows whether the order was taken."""
        traffic, running = self._traffic, self.running
        if not traffic.config.drills.allow or (running and running.id != order.id):
            return
        if running and running.stopped and order.lasts_s > 0:
            return
        self.end()
        if order.lasts_s <= 0:
            return
        lasts_s = min(order.lasts_s, LONGEST_INJECTION_S)
        self.running = RunningDrill(order.id, order.fault, order.replicas, time.time() + lasts_s)
        self._timer = asyncio.get_running_loop().call_later(lasts_s, self.end)
        self._eligible = self._bad = 0
        self._record, traffic.record = traffic.record, self._note
        traffic.identity.drill_mark = order.mark.encode()
        if order.fault != "none":
            links = traffic.fleet.links.values()
            self._pools = [link.pool for link in links if link.replica.name in order.replicas]
            log.warning("a drill injects %r into %r for %g s", order.fault, order.replicas, lasts_s)
            for pool in self._pools:  # all at once, so that no retry finds one of them well
                pool.fault = order.fault
            for pool in self._pools:
                pool.inject(order.fault)

    def end(self) -> None:
        if self.running is not None and self._timer is not None:
            self._timer.cancel()
            self._lift()
            self._traffic.record, self._traffic.identity.drill_mark = self._record, None
            self.running = None

    def warnings(self) -> list[str]:
        if not (self.running and self._pools):
            return []
        names, left_s = ", ".join(self.running.replicas), self.running.until_s - time.time()
        return [f"a drill makes {names} seem to fail, for at most {left_s:.0f} s more"]

    def _lift(self) -> None:
        pools, self._pools = self._pools, []
        for pool in pools:
            pool.inject("none")
        if pools:
            log.info("the drill's fault is lifted")

    def _note(self, record: RequestRecord) -> None:
        self._record(record)
        if record.drill and self.running:
            self.running.requests += 1
        if record.outcome not in ("good", "bad") or record.reason in OVER_QUOTA:
            return
        self._eligible += 1
        self._bad += record.outcome == "bad"
        if self._bad >= _LEAST_BAD and self.running and not self.running.stopped:
            slos = [slo for slo in self._traffic.config.slos if slo.kind == "completion"]
            allowed = 1 - max(slo.target for slo in slos or [DEFAULT])
            if self._bad >= min(0.5, _MOST_BURN * allowed) * self._eligible:
                bad = f"{self._bad} of {self._eligible} requests failed"
                self.running.stopped = f"the error budget was burning: {bad}"
                self._lift()
