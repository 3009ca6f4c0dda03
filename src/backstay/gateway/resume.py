"""Prepares the attempt that finishes a broken stream: where it may run, and what was sent."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from backstay.gateway.attempt import Attempt
from backstay.gateway.bugs import log_bug
from backstay.policy.failover import Failover
from backstay.policy.replica import Replica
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
    if verdict is Verdict.FAILED and not attempt.tokens:
        failover.note_refusal()  # a template that cannot continue may say so with a 500

    def accepts(replica: Replica) -> bool:
        other = traffic.fleet.links.get(replica)
        can_go_on = not failover.needs_continuing_engine or (
            other is not None and other.engine in CONTINUING_ENGINES
        )
        return can_go_on and replica.version == failover.version

    ticket.accepts = accepts
    replicas = traffic.scheduler.catalog.serving.get((ticket.route[0], ticket.lane), [])
    engines = {traffic.fleet.links[r].engine for r in replicas if r.version == failover.version}
    failover.choose(not engines.isdisjoint(CONTINUING_ENGINES))
    if failover.needs_continuing_engine and not traffic.scheduler.able(ticket, now):
        failover.choose(engines.issubset(CONTINUING_ENGINES))  # another kind can replay it now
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
                after = await traffic.sizer.count(
                    ticket, api, failover.next_body(failover.engine), model
                )
            if before.exact and after.exact and after.tokens > before.tokens:
                failover.sent_tokens = after.tokens - before.tokens
    except Exception as error:  # the stream can do without
        log_bug(error)
