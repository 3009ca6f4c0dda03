"""Prepares the attempt that finishes a broken stream: where it may run, and what was sent."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from backstay.gateway.attempt import Attempt
from backstay.gateway.bugs import log_bug
from backstay.policy.failover import Failover
from backstay.policy.ticket import Ticket
from backstay.records.verdict import Verdict
from backstay.wire.apis import Api
from backstay.wire.body import Body
from backstay.wire.continuation import CONTINUING_ENGINES

if TYPE_CHECKING:
    from backstay.gateway.traffic import Traffic

_COUNT_TIMEOUT_S = 1.0


def new_failover(traffic: "Traffic", tenant: str, api: Api, body: Body) -> Failover:
    own = traffic.config.tenants.get(tenant)
    hold = own.hold if own else "tool_calls"
    return Failover(api, body, hold, traffic.config.failover.max_remembered)


def plan(
    traffic: "Traffic",
    failover: Failover,
    ticket: Ticket,
    attempt: Attempt,
    verdict: Verdict,
    now: float,
) -> bool:
    """False if the stream cannot be saved."""
    link = attempt.link
    if not traffic.config.failover.resume:
        failover.transcript.unsaveable = "failover.resume is off"
    if not failover.note_break(link.replica, link.engine, attempt.reason):
        return False
    if verdict is Verdict.REJECTED and not failover.note_refusal():
        return False
    replicas = traffic.scheduler.catalog.serving.get((ticket.route[0], ticket.lane), [])
    ticket.avoid += tuple(other for other in replicas if other.version != failover.version)
    links = [traffic.fleet.links[other] for other in traffic.scheduler.able(ticket, now)]
    others = [other for other in links if other is not link] or [link]
    failover.choose(any(other.engine in CONTINUING_ENGINES for other in others))
    if failover.needs_continuing_engine:
        engines = {other: traffic.fleet.links[other].engine for other in replicas}
        ticket.avoid += tuple(r for r in replicas if engines[r] in ("ollama", "openai"))
    return True


async def count_sent(
    traffic: "Traffic", failover: Failover, ticket: Ticket, api: Api, body: Body
) -> None:
    """The continuation's prompt less the first one. Failing that, the count of events stands."""
    model = traffic.scheduler.catalog.models.get(ticket.route[0])
    if model is None:
        return
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_COUNT_TIMEOUT_S):
                before = await traffic.sizer.count(ticket, api, body, model)
                after = await traffic.sizer.count(ticket, api, failover.next_body(None), model)
            if before.exact and after.exact and after.tokens > before.tokens:
                failover.sent_tokens = after.tokens - before.tokens
    except Exception as error:  # the stream can do without
        log_bug(error)
