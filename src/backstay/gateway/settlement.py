"""What an ended request leaves behind: a charge to its tenant, and its record."""

import time
from typing import TYPE_CHECKING

from backstay.gateway import endings
from backstay.gateway.attempt import Attempt
from backstay.records.request import RequestRecord

if TYPE_CHECKING:
    from backstay.gateway.request import Request


def charge(request: "Request", status: int, used_tokens: int, now: float) -> None:
    """The caller pays for the tokens used. A refusal spends nothing at all."""
    tenant, ticket, user = request.tenant, request.ticket, request.ticket.caller[1]
    tenant.spend_tokens(used_tokens - request.input_tokens, ticket.observed, now)
    if status != 200 and not used_tokens:
        tenant.refund_turn(user, ticket.session)
        if status in (429, 503) or (not request.tries.records and status == 400):
            tenant.refund_rate(user, ticket.observed, now)


def record(
    request: "Request",
    status: int,
    reason: str,
    attempt: Attempt | None,
    used_input: int,
    used_output: int,
    now: float,
) -> RequestRecord:
    failover, duration_s = request.failover, now - request.arrived_s
    if attempt is None and request.ticket.queued_s:
        request.queue_s += now - request.ticket.queued_s
    made = RequestRecord(
        request.id,
        time.time() - duration_s,
        request.api.name,
        request.tenant.name,
        request.model,
        request.lane.name if request.lane else "",
        request.body is not None and request.body.stream,
        200 if request.reply.has_begun else status,
        endings.outcome(status, reason),
        reason,
        request.queue_s,
        None,
        duration_s,
        used_input or request.input_tokens,
        used_output,
        request.tries.records,
        request.ticket.observed,
        hedged=request.was_hedged,
    )
    if failover is not None:
        made.resumes, made.unprotected = failover.resumes, bool(failover.transcript.unsaveable)
        if failover.transcript.has_begun:
            made.first_token_s = (request.first_token_s or now) - request.arrived_s
    if (degraded := request.degraded) is not None:
        made.model, made.fallback = degraded.model, degraded.stand_in
        if status == 200:
            made.outcome, made.reason = "bad", "fallback"
    return made
