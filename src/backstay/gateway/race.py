"""A hedged request's two attempts, until one of them has output or ends.

The race owns both attempts, and hands the request whichever is left. So the request never has more
than one, and knows nothing of the other but its verdict.
"""

from time import monotonic
from typing import TYPE_CHECKING

from backstay.gateway import recovery, resume
from backstay.gateway.attempt import Attempt
from backstay.gateway.outbound import must_add_usage
from backstay.policy.failover import Failover
from backstay.policy.hedging import exchange_room
from backstay.policy.ticket import Ticket
from backstay.records.verdict import Verdict
from backstay.wire.answers import Answer
from backstay.wire.transcript import Transcript

if TYPE_CHECKING:
    from backstay.gateway.request import Request

_FROM_OUTSIDE = (Verdict.CANCELLED, Verdict.EXPIRED)


class Race:
    def __init__(self, request: "Request", first: Attempt, spare: Ticket) -> None:
        """`spare` holds room on another replica."""
        assert spare.replica is not None and request.body is not None
        traffic, api, body = request.traffic, request.api, request.body
        self._request, self._first, self._spare = request, first, spare
        link = traffic.fleet.links[spare.replica]
        adds_usage = body.stream and must_add_usage(api, body, link)
        payload = traffic.outbound.build(request.call, body, first.model, adds_usage)
        head = link.pool.head(api.path, payload, request.call.claims.passed_on)
        answer = Answer(api, spare.slots, adds_usage)
        self._second = Attempt(
            self, api, link, answer, head, payload, first.model, first.prompt_tokens, monotonic()
        )
        self._failovers: dict[Attempt, Failover | None] = {first: request.failover}

    def start(self, now: float) -> None:
        self._first.owner, self._request.was_hedged = self, True
        self._second.link.attempts.add(self._second)
        self._second.start(now)

    def transcript(self, attempt: Attempt) -> Transcript:
        request = self._request
        assert request.body is not None
        failover = resume.new_failover(
            request.traffic, request.tenant.name, request.api, request.body
        )
        self._failovers[attempt], attempt.has_tools = failover, request.body.has_tools
        return failover.transcript

    def could_move(self) -> bool:
        return True

    def note_first_token(self, attempt: Attempt) -> None:
        self._win(attempt)
        self._request.note_first_token(attempt)

    def relay(self, attempt: Attempt, data: bytes) -> None:
        self._win(attempt)
        self._request.relay(attempt, data)

    def conclude(self, attempt: Attempt, verdict: Verdict) -> None:
        if verdict is Verdict.OK:
            self._win(attempt)
            self._request.conclude(attempt, verdict)
        elif verdict in _FROM_OUTSIDE and attempt is self._first:
            self._second.stop(Verdict.CANCELLED)
            self._request.conclude(attempt, verdict)
        else:
            self._drop(attempt, verdict)

    def _win(self, attempt: Attempt) -> None:
        if attempt is self._second:
            self._request.traffic.hedges.note_wait(self._request, self._first, monotonic())
        self._other(attempt).stop(Verdict.OUTRUN)

    def _drop(self, loser: Attempt, verdict: Verdict) -> None:
        """The request goes on with the other attempt."""
        request, left, now = self._request, self._other(loser), monotonic()
        traffic, tries = request.traffic, request.tries
        loser.link.attempts.remove(loser)
        tries.note_end(loser, verdict, request.arrived_s, now)
        if verdict not in (Verdict.OUTRUN, *_FROM_OUTSIDE):
            recovery.blame(request, loser, verdict, now)
            request.ticket.avoid += (loser.link.replica,)
        tries.leave(loser.link.replica, now)
        if left is self._second:
            exchange_room(request.ticket, self._spare)
        traffic.scheduler.release(self._spare)
        left.owner, request.running, request.failover = request, left, self._failovers.get(left)
        loser.owner = request  # it must not keep the race alive, nor the race it
        if traffic.scheduler.waiting:
            traffic.dispatch()

    def _other(self, attempt: Attempt) -> Attempt:
        return self._second if attempt is self._first else self._first
