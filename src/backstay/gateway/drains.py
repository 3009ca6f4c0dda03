"""Keeps the replicas that an operator has drained out of service."""

import logging
import time
from time import monotonic

from backstay.gateway.attempt import Attempt
from backstay.gateway.race import Race
from backstay.gateway.recovery import request_of
from backstay.gateway.traffic import Traffic
from backstay.policy.retry import MOST_ATTEMPTS
from backstay.records.advice import DRAIN, Advice, Drain
from backstay.records.verdict import Verdict
from backstay.wire.apis import CHAT
from backstay.wire.continuation import CONTINUING_ENGINES, can_continue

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
        for link in traffic.fleet.links.values():
            name, exclusions = link.replica.name, link.replica.exclusions
            if drain := drains.get(name):
                if DRAIN not in exclusions:
                    log.info("replica %r is drained", name)
                exclusions[DRAIN] = _reason(drain)
            elif exclusions.pop(DRAIN, None):
                log.info("replica %r is no longer drained", name)
        self.move_requests()
        traffic.dispatch()

    def move_requests(self) -> None:
        """A drain is a choice, so an answer that a move could lose stays, and is tried later."""
        for link in list(self._traffic.fleet.links.values()):
            if (drain := self.advice.drains.get(link.replica.name)) and drain.move:
                for attempt in list(link.attempts):
                    if attempt in link.attempts and self._survives_move(attempt):
                        attempt.stop(Verdict.MOVED, "an operator drained it")

    def warnings(self) -> list[str]:
        known = {replica.name for replica in self._traffic.fleet.links}
        return [
            f"replica {name!r} is drained but not in the config; `backstay undrain` forgets it"
            for name in self.advice.drains
            if name not in known
        ]

    def _survives_move(self, attempt: Attempt) -> bool:
        if isinstance(attempt.owner, Race):
            return True  # its other attempt goes on
        traffic, request = self._traffic, request_of(attempt)
        if not attempt.could_move or len(request.tries.records) + 1 >= MOST_ATTEMPTS:
            return False
        if request.failover is None or not request.failover.transcript.has_begun:
            return not attempt.flowing
        transcript, body = request.failover.transcript, request.body
        # Whether reasoning can be continued depends on the model's template.
        if transcript.unsaveable or not transcript.text("content"):
            return False
        if not (traffic.config.failover.resume and body and can_continue(request.api, body)):
            return False
        return request.api is not CHAT or any(
            other.version == attempt.link.replica.version
            and traffic.fleet.links[other].engine in CONTINUING_ENGINES
            for other in traffic.scheduler.able(request.ticket, monotonic())
        )


def _reason(drain: Drain) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(drain.since_s))
    return f"drained by an operator at {since}"
