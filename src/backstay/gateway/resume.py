"""Prepares the attempt that finishes a broken stream: where it may run, and what was sent."""

import asyncio
import contextlib
from time import monotonic
from typing import TYPE_CHECKING

from backstay.gateway import sent_ids
from backstay.gateway.attempt import Attempt
from backstay.gateway.bugs import log_bug
from backstay.policy.failover import Failover
from backstay.policy.replica import Replica
from backstay.policy.ticket import Ticket
from backstay.records.verdict import Verdict
from backstay.wire.apis import Api
from backstay.wire.body import Body

if TYPE_CHECKING:
    from backstay.gateway.traffic import Traffic

_COUNT_TIMEOUT_S = 1.0
_IDS_TIMEOUT_S = 2.0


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
    if attempt.flowing:
        failover.waits_until_s = now + traffic.config.failover.stall_timeout
    if (verdict is Verdict.REJECTED or attempt.differs) and not failover.note_refusal():
        return False
    if verdict is Verdict.FAILED and not attempt.tokens:
        failover.note_refusal()  # a template that cannot continue may say so with a 500

    def accepts(replica: Replica) -> bool:
        other = traffic.fleet.links.get(replica)
        return failover.suits(other.engine if other else None) and (
            replica.version == failover.version
        )

    ticket.accepts = accepts
    replicas = traffic.scheduler.catalog.serving.get((ticket.route[0], ticket.lane), [])
    engines = {traffic.fleet.links[r].engine for r in replicas if r.version == failover.version}
    failover.choose(not engines.isdisjoint(failover.engines or ()))
    if failover.continues and failover.engines and not traffic.scheduler.able(ticket, now):
        failover.choose(engines.issubset(failover.engines))  # another kind can replay it now
    return True


async def count_sent(
    traffic: "Traffic", failover: Failover, ticket: Ticket, api: Api, body: Body
) -> None:
    """The continuation's prompt less the first one. Failing that, the count of events stands."""
    model = traffic.scheduler.catalog.models.get(ticket.route[0])
    if failover.prompt_ids is not None:
        await _find_ids(traffic, failover, ticket)
        return
    if model is None:
        return
    try:
        with contextlib.suppress(TimeoutError):
            engines = {traffic.fleet.links[replica].engine for replica in model.replicas}
            api, body, longer = failover.bodies_to_count(engines)
            async with asyncio.timeout(_COUNT_TIMEOUT_S):
                before = await traffic.sizer.count(ticket, api, body, model)
                after = await traffic.sizer.count(ticket, api, longer, model)
            if before.exact and after.exact and after.tokens > before.tokens:
                failover.sent_tokens = after.tokens - before.tokens
    except Exception as error:  # the stream can do without
        log_bug(error)


async def _find_ids(traffic: "Traffic", failover: Failover, ticket: Ticket) -> None:
    """Without the ids of what was sent, the next attempt is a replay."""
    ids = None
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_IDS_TIMEOUT_S):
            for replica in traffic.scheduler.able(ticket, monotonic())[:1]:
                link = traffic.fleet.links[replica]
                ids = await sent_ids.find(link, ticket.route[0], failover.transcript)
    if ids:
        failover.sent_ids, failover.sent_tokens = ids, len(ids)
    else:
        failover.continues = False
