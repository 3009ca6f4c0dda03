"""Keeps the replicas that an operator has drained out of service."""

import logging
import time

from backstay.gateway.traffic import Traffic
from backstay.records.advice import DRAIN, Advice, Drain

log = logging.getLogger("backstay.gateway")


class Drains:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self.advice = Advice()

    def advise(self, advice: Advice) -> None:
        self.advice = advice
        self.apply()

    def apply(self) -> None:
        traffic, drains = self._traffic, self.advice.drains
        links = list(traffic.fleet.links.values())
        for link in links:
            name, exclusions = link.replica.name, link.replica.exclusions
            if drain := drains.get(name):
                if DRAIN not in exclusions:
                    log.info("replica %r is drained", name)
                exclusions[DRAIN] = _reason(drain)
            elif exclusions.pop(DRAIN, None):
                log.info("replica %r is no longer drained", name)
        for link in links:
            if (drain := drains.get(link.replica.name)) and drain.move:
                traffic.move_off(link, "an operator drained it")
        traffic.dispatch()

    def warnings(self) -> list[str]:
        known = {replica.name for replica in self._traffic.fleet.links}
        return [
            f"replica {name!r} is drained but not in the config; `backstay undrain` forgets it"
            for name in self.advice.drains
            if name not in known
        ]


def _reason(drain: Drain) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(drain.since_s))
    return f"drained by an operator at {since}"
