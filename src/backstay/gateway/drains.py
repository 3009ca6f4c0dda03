"""Keeps the replicas that an operator has drained out of service."""

import time
from time import monotonic

from backstay.gateway import events
from backstay.gateway.attempt import Attempt
from backstay.gateway.moves import safe_places
from backstay.gateway.race import Race
from backstay.gateway.traffic import Traffic
from backstay.records.advice import DRAIN, Advice, Drain
from backstay.records.verdict import Verdict


class Drains:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self.advice = Advice()

    def advise(self, advice: Advice) -> None:
        self.advice = advice
        self.apply()

    def apply(self) -> None:
        traffic, drains = self._traffic, self.advice.drains
        for link in traffic.fleet.links.values():
            name, exclusions = link.replica.name, link.replica.exclusions
            if drain := drains.get(name):
                if DRAIN not in exclusions:
                    line = f"replica {name!r} is drained"
                    events.tell(events.event("drain", name, line, time_s=drain.since_s))
                exclusions[DRAIN] = _reason(drain)
            elif exclusions.pop(DRAIN, None):
                events.tell(events.event("drain", name, f"replica {name!r} is no longer drained"))
        self.move_requests()
        traffic.dispatch()

    def move_requests(self) -> None:
        """A drain is a choice, so an answer that a move could lose stays, and is tried later."""
        for link in list(self._traffic.fleet.links.values()):
            if (drain := self.advice.drains.get(link.replica.name)) and drain.move:
                for attempt in list(link.attempts):
                    if attempt in link.attempts and _survives_move(attempt):
                        attempt.stop(Verdict.MOVED, "an operator drained it")

    def warnings(self) -> list[str]:
        known = {replica.name for replica in self._traffic.fleet.links}
        return [
            f"replica {name!r} is drained but not in the config; `backstay undrain` forgets it"
            for name in self.advice.drains
            if name not in known
        ]


def _survives_move(attempt: Attempt) -> bool:
    """A race's other attempt goes on."""
    return isinstance(attempt.owner, Race) or bool(safe_places(attempt, monotonic()))


def _reason(drain: Drain) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(drain.since_s))
    return f"drained by an operator at {since}"
