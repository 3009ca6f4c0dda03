"""What follows a request's failed attempt: another attempt, a quarantine or an error."""

import asyncio
import math
from time import monotonic
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from backstay.gateway import endings, events, fallback, resume
from backstay.gateway.attempt import Attempt
from backstay.policy.poison import CRASHES, QUARANTINE_S
from backstay.policy.retry import MOST_ATTEMPTS, SAME_REPLICA_PAUSE_S
from backstay.records.verdict import Verdict

if TYPE_CHECKING:
    from backstay.gateway.request import Request

_PATIENT_PAUSE_S = 1.0


def blame(request: "Request", attempt: Attempt, verdict: Verdict, now: float) -> None:
    if attempt.saw_engine_die:
        attempt.was_lost, attempt.link.described_s = True, -math.inf
    request.traffic.note_trouble(attempt.link, verdict, now)
    request.tries.note_failure(attempt, verdict, bool(request.body and request.body.stream), now)


def recover(request: "Request", attempt: Attempt, verdict: Verdict, now: float) -> None:
    answer = attempt.answer
    if (
        verdict is Verdict.REJECTED
        and answer.hides_usage
        and b"stream_options" in answer.error_body
    ):
        attempt.link.refuses_usage, verdict = True, Verdict.MOVED  # the fault is the gateway's
    blame(request, attempt, verdict, now)
    if not _retry(request, attempt, verdict, now):
        give_up(request, attempt, verdict)


def could_move(request: "Request") -> bool:
    """Whether another replica could take it from the one that it is on, or else its fallback."""
    own, failover = request.ticket.replica, request.failover
    has_begun = failover is not None and failover.transcript.has_begun
    if own is None:
        return False
    others = request.traffic.scheduler.able(replace(request.ticket, avoid=(own,)), monotonic())
    if has_begun:
        return any(other.version == own.version for other in others)
    return bool(others) or fallback.could_take_over(request)


def request_of(attempt: Attempt) -> "Request":
    """Of an attempt that is in no race."""
    return cast("Request", attempt.owner)


def give_up(request: "Request", attempt: Attempt, verdict: Verdict) -> None:
    failover, reply = request.failover, request.reply
    # A fallback's refusal must not hide that the model which was asked for is out.
    if endings.passes_through(verdict, attempt.status) and not (
        reply.has_begun or request.degraded
    ):
        request.settle(attempt.status, endings.ENGINE_REASONS[verdict], attempt)
        reply.deliver(attempt)
    elif failover is not None and failover.first_failure:
        request.end_with(endings.broke_off(failover, attempt), attempt)
    else:
        request.end_with(endings.failed(attempt, verdict, len(request.tries.records)), attempt)


def strand(request: "Request") -> None:
    """No replica is left that could serve it."""
    if _may_wait(request, monotonic()):
        request.ticket.avoid = ()  # the one that it broke on may be the first to come back
    elif request.failover is not None and request.failover.first_failure:
        request.refuse(endings.broke_off(request.failover, None))
    else:
        request.refuse(endings.stranded(request.model, request.tries.records))


def _may_wait(request: "Request", now: float) -> bool:
    """Half an answer cannot be asked for again, so it outwaits replicas that are full or away."""
    has_attempts = len(request.tries.records) < MOST_ATTEMPTS
    return request.failover is not None and now < request.failover.waits_until_s and has_attempts


def _retry(request: "Request", attempt: Attempt, verdict: Verdict, now: float) -> bool:
    """On another replica if there is one, and otherwise on the same one after a pause."""
    traffic, ticket, tries = request.traffic, request.ticket, request.tries
    was_refused = verdict is Verdict.REJECTED or attempt.differs
    if (failover := request.failover) is not None:
        failover.transcript.drop_held()
    if failover is not None and failover.transcript.has_begun:
        if not resume.plan(traffic, failover, ticket, attempt, verdict, now):
            return False
        # Another plan follows a refused one, and that is nobody's failure.
        verdict = Verdict.MOVED if verdict is Verdict.REJECTED else verdict
    elif attempt.flowing:
        return False
    traffic.retries.fund(traffic.requests, now)
    elsewhere = tries.plan(attempt.link.replica, verdict, traffic.scheduler, traffic.retries, now)
    if was_refused:  # it could not continue the answer, and may well replay it
        ticket.avoid = tuple(other for other in ticket.avoid if other is not attempt.link.replica)
    pause_s = 0.0 if elsewhere else SAME_REPLICA_PAUSE_S
    if elsewhere is None:
        if not (verdict in (Verdict.BUSY, Verdict.UNREACHABLE) and _may_wait(request, now)):
            return False
        tries.leave(attempt.link.replica, now)
        ticket.avoid, pause_s = (), _PATIENT_PAUSE_S
    if request.waiting is not None:
        request.waiting.cancel()
    traffic.scheduler.release(ticket)
    ticket.is_suspect |= tries.is_suspect
    ticket.tokens = request.input_tokens + (failover.sent_tokens if failover else 0)
    if elsewhere and not (tries.may_be_poison or (failover and failover.needs_count)):
        _requeue(request)
    else:
        request.waiting = asyncio.create_task(_retry_later(request, pause_s))
        traffic.dispatch()
    return True


async def _retry_later(request: "Request", pause_s: float) -> None:
    traffic, failover, crashes = request.traffic, request.failover, request.tries.crashes
    may_be_poison = request.tries.may_be_poison
    if may_be_poison and crashes and await crashes.convict(traffic.fleet.links.values()):
        traffic.quarantine.add(request.tenant.name, request.call.body, monotonic())
        _tell_quarantine(request)
        request.refuse(endings.quarantined(QUARANTINE_S))
        return
    if pause_s:
        await asyncio.sleep(pause_s)
    if failover is not None and failover.needs_count and request.body is not None:
        await resume.count_sent(traffic, failover, request.ticket, request.api, request.body)
    if failover is not None and failover.is_spent:
        request.settle(200, "")
        request.reply.caller.end(failover.closing("length", request.input_tokens))
    else:
        _requeue(request)


def _tell_quarantine(request: "Request") -> None:
    tenant = request.tenant.name
    line = (
        f"a request of tenant {tenant!r} has brought down {CRASHES} replicas, "
        f"and is refused for {QUARANTINE_S:.0f} s"
    )
    events.record(events.event("quarantine", tenant, line, "warning", request_id=request.id))


def _requeue(request: "Request") -> None:
    scheduler, ticket, now = request.traffic.scheduler, request.ticket, monotonic()
    request.waiting = None
    scheduler.resubmit(ticket, now)
    request.traffic.dispatch()
    # Half an answer is worth waiting for a replica to come back, and the sweep bounds that.
    if not (ticket.replica or request.reply.has_begun or scheduler.able(ticket, now)):
        strand(request)
