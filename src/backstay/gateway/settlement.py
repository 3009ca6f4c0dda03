"""What an ended request leaves behind: a charge to its tenant, and its record."""

import time
from typing import TYPE_CHECKING

from backstay.gateway import endings
from backstay.gateway.attempt import Attempt
from backstay.gateway.call import NO_CLAIMS, Call, Claims
from backstay.records.request import RequestRecord
from backstay.wire.apis import Api
from backstay.wire.refusal import Refusal

if TYPE_CHECKING:
    from backstay.gateway.request import Request
    from backstay.gateway.traffic import Traffic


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
    ticket, duration_s = request.ticket, now - request.arrived_s
    made = RequestRecord(
        request.id,
        time.time() - duration_s,
        request.api.name,
        request.tenant.name,
        request.model,
        request.lane.name if request.lane else "",
        False,
        status,
        "good",
        reason,
        request.queue_s,
        None,
        duration_s,
        used_input,
        used_output,
        request.tries.records,
        ticket.observed,
    )
    # A plain call that went well at once needs little more (benchmarks/cost, 1 KB requests).
    if attempt is not None:
        answer, made.version = attempt.answer, attempt.link.replica.version or ""
        made.is_counted = answer.input_tokens is not None
        made.cached_tokens, made.reasoning_tokens = answer.cached_tokens, answer.reasoning_tokens
    if user := ticket.caller[1]:
        made.user = request.traffic.pseudonym(made.tenant, user)
    if request.call.claims is not NO_CLAIMS:
        _add_claims(made, request.traffic, request.call.claims)
    if (
        status != 200
        or request.failover
        or request.tries.has_details
        or request.degraded
        or request.reply.has_begun
        or ticket.is_provisioned
    ):
        _add_the_unusual(made, request, attempt, status, now)
    return made


def refused(traffic: "Traffic", id: str, call: Call, api: Api, refusal: Refusal) -> RequestRecord:
    """For a request that was turned away before its body was read."""
    made = RequestRecord(
        id=id,
        time_s=time.time(),
        api=api.name,
        tenant=call.tenant.name if call.tenant else "",
        model="",
        lane="",
        stream=False,
        status=refusal.status,
        outcome=endings.outcome(refusal.status, refusal.code),
        reason=refusal.code,
        queue_s=0.0,
        first_token_s=None,
        duration_s=0.0,
        input_tokens=0,
        output_tokens=0,
        attempts=[],
        observed=[],
    )
    made.user = call.claims.user and traffic.pseudonym(made.tenant, call.claims.user)
    _add_claims(made, traffic, call.claims)
    return made


def _add_claims(made: RequestRecord, traffic: "Traffic", claims: Claims) -> None:
    made.client_retry, made.traceparent = claims.client_retry, claims.traceparent
    made.drill = claims.is_drill and traffic.identity.drill_mark is not None
    if claims.session:
        made.session = traffic.pseudonym(made.tenant, claims.session)


def _add_the_unusual(
    made: RequestRecord, request: "Request", attempt: Attempt | None, status: int, now: float
) -> None:
    made.outcome = endings.outcome(status, made.reason)
    made.status = 200 if request.reply.has_begun else status
    made.stream = request.body is not None and request.body.stream
    made.input_tokens = made.input_tokens or request.input_tokens
    made.hedged, made.provisioned = request.was_hedged, request.ticket.is_provisioned
    if attempt is None and request.ticket.queued_s:
        made.queue_s += now - request.ticket.queued_s
    made.version = made.version or request.tries.version or _version_meant(request)
    if (failover := request.failover) is not None:
        made.resumes, made.unprotected = failover.resumes, bool(failover.transcript.unsaveable)
        if failover.transcript.has_begun:
            made.first_token_s = (request.first_token_s or now) - request.arrived_s
        if failover.resumes:  # the last engine counted what was sent before as its prompt
            made.cached_tokens = made.cached_tokens and min(made.cached_tokens, made.input_tokens)
            if failover.continues and failover.transcript.text("reasoning"):
                made.reasoning_tokens = None
    if (degraded := request.degraded) is not None:
        made.model, made.fallback, made.version = degraded.model, degraded.stand_in, ""
        if status == 200:
            made.outcome, made.reason = "bad", "fallback"
    elif not made.model and request.body is not None:
        made.model = request.traffic.known_name(request.body.model)


def _version_meant(request: "Request") -> str:
    """For a request that reached no replica, so that a version's outage counts against it."""
    scheduler = request.traffic.scheduler
    if request.ticket.version or (model := scheduler.catalog.models.get(request.model)) is None:
        return request.ticket.version
    versions = {replica.version or "" for replica in model.replicas}
    return versions.pop() if len(versions) == 1 else ""
