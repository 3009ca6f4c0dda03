"""Finds the attempts whose first token is late, and starts a race for each that may have one.

It looks over the new attempts now and then, so that a quick one costs nothing (benchmarks/cost).
"""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from backstay.gateway.attempt import Attempt
from backstay.gateway.bugs import log_bug
from backstay.gateway.race import Race
from backstay.gateway.recovery import request_of
from backstay.policy.hedging import LEAST_LATE_S, MOST_PLAIN_TOKENS, HedgePolicy, Size, size_of

if TYPE_CHECKING:
    from backstay.gateway.request import Request
    from backstay.gateway.traffic import Traffic

_LOOK_S = LEAST_LATE_S
_YOUNG_S = 0.03


class Hedges:
    def __init__(self, traffic: "Traffic") -> None:
        self._traffic = traffic
        self._policy = HedgePolicy()
        self._seen: set[Attempt] = set()
        self._timers: dict[Attempt, asyncio.TimerHandle] = {}
        self._looked_s = 0.0
        self._looking: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._looking = asyncio.create_task(self._keep_looking())

    def stop(self) -> None:
        for waiting in (self._looking, *self._timers.values()):
            if waiting is not None:
                waiting.cancel()

    def note_wait(self, request: "Request", attempt: Attempt, now: float) -> None:
        if size := _size(request, attempt):
            self._policy.note(size, now - attempt.began_s)

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_S)
            try:
                self._look(monotonic())
            except Exception as error:
                log_bug(error)

    def _look(self, now: float) -> None:
        config, running = self._traffic.config.hedging, set[Attempt]()
        for link in self._traffic.fleet.links.values() if config.enabled else ():
            running |= link.attempts
            last = link.finished
            if last is not None and last.ended_s > self._looked_s and not last.is_stream:
                self.note_wait(request_of(last), last, last.ended_s)
        for ended in self._timers.keys() - running:
            self._timers.pop(ended).cancel()
        for attempt in running - self._seen:
            if now - attempt.began_s < _YOUNG_S:
                running.remove(attempt)  # it may well end before the next look
            elif not (attempt.tokens or isinstance(attempt.owner, Race)):
                size = _size(request_of(attempt), attempt)
                if size and (late_s := self._policy.late_s(size, config)):
                    self._timers[attempt] = asyncio.get_running_loop().call_later(
                        attempt.began_s + late_s - now, self._hedge, attempt
                    )
        self._seen, self._looked_s = running, now

    def _hedge(self, attempt: Attempt) -> None:
        del self._timers[attempt]
        traffic, request, now = self._traffic, request_of(attempt), monotonic()
        if request.running is not attempt or attempt.tokens or attempt.flowing:
            return
        # One that has failed before may be why, and must not be put on two replicas at once.
        if request.tries.records or traffic.stopping:
            return
        if not self._policy.can_afford(traffic.requests, traffic.config.hedging):
            return
        strained = [
            replica
            for replica in traffic.scheduler.able(request.ticket, now)
            if replica.breaker.state != "closed" or traffic.fleet.links[replica].load.waiting
        ]
        spare = replace(
            request.ticket,
            owner=None,
            observed=[],
            tokens=request.input_tokens,
            replica=None,
            passed=None,
            avoid=(attempt.link.replica, *strained),
        )
        is_fit = any(other.is_in_service for other in traffic.scheduler.able(spare, now))
        if is_fit and traffic.scheduler.start_spare(spare, now):
            self._policy.spend()
            Race(request, attempt, spare).start(now)


def _size(request: "Request", attempt: Attempt) -> Size | None:
    """None for a request that is never hedged."""
    body, awaited = request.body, 0
    if body is None or (request.failover is not None and request.failover.first_failure):
        return None
    if request.api.output_fields and not body.stream:
        awaited = body.max_tokens or 0
        if not 0 < awaited <= MOST_PLAIN_TOKENS:
            return None
    return size_of(attempt.model, request.api.name, attempt.prompt_tokens, awaited)
