"""Where a running request could go, for a move that is a choice and so must lose nothing."""

from msgspec.structs import replace

from backstay.gateway.attempt import Attempt
from backstay.gateway.recovery import request_of
from backstay.policy.replica import Replica
from backstay.policy.retry import MOST_ATTEMPTS
from backstay.wire.apis import CHAT
from backstay.wire.continuation import CONTINUING_ENGINES, can_continue


def safe_places(attempt: Attempt, now: float) -> list[Replica]:
    """The other replicas that would take it at once, and surely finish its answer.

    It must be in no race.
    """
    request, own = request_of(attempt), attempt.link.replica
    traffic, ticket, failover = request.traffic, request.ticket, request.failover
    if len(request.tries.records) + 1 >= MOST_ATTEMPTS:
        return []
    others = [
        other
        for other in traffic.scheduler.able(replace(ticket, avoid=(*ticket.avoid, own)), now)
        if other.is_in_service and other.has_room(ticket.lane > 0, ticket.slots, ticket.tokens)
    ]
    others = traffic.scheduler.kept.open_to(others, ticket)
    if failover is None or not failover.transcript.has_begun:
        return [] if attempt.flowing else others
    # Whether reasoning can be continued depends on the model's template.
    if failover.transcript.unsaveable or not failover.transcript.text("content"):
        return []
    body = request.body
    if not (traffic.config.failover.resume and body and can_continue(request.api, body)):
        return []
    return [
        other
        for other in others
        if other.version == own.version
        and (request.api is not CHAT or traffic.fleet.links[other].engine in CONTINUING_ENGINES)
    ]
