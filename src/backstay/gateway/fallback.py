"""Answers a request that its own model cannot: from another model, or with a fixed message.

Only a request that has been sent nothing falls back, and only once to a model.
"""

import re
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct

from backstay.config.schema import Fallback
from backstay.gateway.attempt import Attempt
from backstay.policy.catalog import Model
from backstay.policy.scheduler import unavailable
from backstay.policy.sizing import Size
from backstay.records.request import FIXED_MESSAGE
from backstay.wire import canned, http
from backstay.wire.refusal import Refusal

if TYPE_CHECKING:
    from backstay.gateway.request import Request

_OUTPUT_CAP = re.compile(rb"x-backstay-max-output-tokens: \d+\r\n")
_OUTAGES = ("unavailable", "upstream_failed", "overloaded")


class Degraded(Struct):
    model: str  # that was asked for
    own: Fallback
    cause: Refusal
    headers: bytes  # the reply's, with no label
    stand_in: str = ""


def stand_in(request: "Request", cause: Refusal) -> Model:
    """For a model that no replica has named yet. Raises `cause` if nothing stands in."""
    degraded = _degrade(request, cause)
    if degraded is None or (model := _other_model(request, degraded)) is None:
        raise cause
    _label(request, degraded, model.name)
    return model


def take_over(request: "Request", refusal: Refusal, attempt: Attempt | None) -> bool:
    """Whether the request has been dealt with here, so that `refusal` is not to be sent."""
    failover = request.failover
    if (attempt and attempt.flowing) or (failover and failover.transcript.has_begun):
        return False
    if (degraded := request.degraded or _degrade(request, refusal)) is None:
        return False
    if not degraded.stand_in and _requeue(request, degraded, attempt):
        return True
    _label(request, degraded, "")
    # The caller's own limits and faults are told as they are.
    if not request.is_admitted and refusal is not degraded.cause:
        return False
    if refusal.code == "request_quarantined":
        return False
    if not _send_message(request, degraded, attempt):
        request.settle(degraded.cause.status, degraded.cause.code, attempt)
        request.reply.refuse(degraded.cause)
    return True


def could_take_over(request: "Request") -> bool:
    """For a request that has been sent nothing, if its replica were given up on."""
    degraded = request.degraded or _plan(request, unavailable(request.model))
    if degraded is None or request.body is None:
        return False
    if degraded.own.message and canned.can_answer(request.body):
        return True
    model = None if degraded.stand_in else _other_model(request, degraded)
    return model is not None and any(replica.is_in_service for replica in model.replicas)


def _degrade(request: "Request", cause: Refusal) -> Degraded | None:
    request.degraded = _plan(request, cause)
    return request.degraded


def _plan(request: "Request", cause: Refusal) -> Degraded | None:
    traffic, body = request.traffic, request.body
    # Another model's vectors or scores cannot be mixed with this one's.
    if body is None or not request.api.output_fields or traffic.stopping:
        return None
    if cause.code not in (*_OUTAGES, "timeout"):
        return None
    asked = request.model or body.model
    for name, own in traffic.config.models.items():
        if own.fallback and asked in (name, *own.aliases) and _may_use(request, name, *own.aliases):
            return Degraded(name, own.fallback, cause, request.call.reply_headers)
    return None


def _may_use(request: "Request", *names: str) -> bool:
    return not request.tenant.models_limit.refuses(not request.tenant.lists(*names), [])


def _other_model(request: "Request", degraded: Degraded) -> Model | None:
    name = degraded.own.model or ""
    model = request.traffic.scheduler.catalog.models.get(name)
    if model is None or degraded.cause.code not in _OUTAGES:
        return None
    return model if _may_use(request, name, model.name) else None


def _requeue(request: "Request", degraded: Degraded, attempt: Attempt | None) -> bool:
    traffic, ticket, body, now = request.traffic, request.ticket, request.body, monotonic()
    if not (request.is_admitted and body and (model := _other_model(request, degraded))):
        return False
    if request.waiting is not None:
        request.waiting.cancel()
    request.tries.leave(attempt.link.replica if attempt else None, now)
    request.tries.start_afresh()
    traffic.scheduler.release(ticket)
    if ticket.queued_s:
        request.queue_s += now - ticket.queued_s
    request.model, request.failover, request.waiting = model.name, None, None
    ticket.tokens, ticket.queued_s, ticket.unable_s = request.input_tokens, 0.0, None
    try:
        size = Size(request.input_tokens, body.estimate.floor)
        traffic.sizes.place(ticket, body, model, size)
        if _OUTPUT_CAP.search(degraded.headers):  # the other model may have less room
            request.call.reply_headers, body.max_tokens = (
                _OUTPUT_CAP.sub(b"", degraded.headers),
                None,
            )
            at_most = min(body.estimate.ceiling, 2 * size.tokens)  # it may be only an estimate
            request.cap_output(body, model, Size(max(size.tokens, at_most), size.surely))
            degraded.headers = request.call.reply_headers
        _label(request, degraded, model.name)
        request.queue(now)
    except Refusal:
        return False
    traffic.dispatch()
    return True


def _send_message(request: "Request", degraded: Degraded, attempt: Attempt | None) -> bool:
    body, text, reply = request.body, degraded.own.message, request.reply
    if not (body and text and canned.can_answer(body)):
        return False
    _label(request, degraded, FIXED_MESSAGE)
    data = canned.answer(request.api, body, request.id, text)
    if attempt is not None:
        request.tries.leave(attempt.link.replica, monotonic())
    request.settle(200, "")
    if reply.has_begun:
        reply.caller.end(data)
    else:
        reply.caller.reply(200, http.EVENT_STREAM if body.stream else http.JSON, data)
    return True


def _label(request: "Request", degraded: Degraded, stand_in: str) -> None:
    """An empty `stand_in` takes the label off."""
    degraded.stand_in = stand_in
    label = http.header("x-backstay-fallback", stand_in) if stand_in else b""
    request.call.reply_headers = degraded.headers + label
    if label and request.reply.has_begun:
        request.reply.comment(label.rstrip(), monotonic())
