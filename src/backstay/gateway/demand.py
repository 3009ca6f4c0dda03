"""Each model's demand, and what its queue waits for, counted only when the status is asked for."""

from collections.abc import Iterable
from operator import attrgetter

from backstay.config.schema import Limits
from backstay.policy.limit import Limit
from backstay.policy.replica import Replica
from backstay.policy.scheduler import Scheduler
from backstay.policy.ticket import Ticket
from backstay.records.status import Hold, ModelDemand


def of_models(
    scheduler: Scheduler, tickets: Iterable[Ticket], limits: Limits, now: float
) -> list[ModelDemand]:
    """`tickets` are those of the live requests."""
    found = {
        name: ModelDemand(
            name,
            model.parent,
            len(model.replicas),
            [r.name for r in model.replicas if r.is_in_service],
        )
        for name, model in scheduler.catalog.models.items()
        if name == model.name
    }
    for ticket in tickets:
        if ticket.replica is not None and (demand := found.get(ticket.route[0])):
            demand.running += 1
            demand.wanted_slots += ticket.slots
            demand.wanted_tokens += ticket.tokens
    most = Limit("global_concurrency", limits.global_concurrency, limits.observe).enforced
    for index, lane in enumerate(scheduler.lanes):
        waiting: dict[str, list[Ticket]] = {}
        reserving = (held.ticket for held in lane.reservations.values())
        for ticket in (*lane.returning, *reserving, *lane.queue):
            waiting.setdefault(ticket.route[0], []).append(ticket)
        for name in waiting.keys() & found.keys():
            _add_queue(found[name], waiting[name], scheduler, _limit(scheduler, index, most), now)
    return list(found.values())


def _add_queue(
    demand: ModelDemand, queue: list[Ticket], scheduler: Scheduler, limit: Hold | None, now: float
) -> None:
    demand.queued += len(queue)
    if limit is None:  # otherwise another replica would start none of them
        demand.wanted_slots += sum(ticket.slots for ticket in queue)
        demand.wanted_tokens += sum(ticket.tokens for ticket in queue)
    oldest = min(queue, key=attrgetter("queued_s"))
    if now - oldest.queued_s >= demand.longest_wait_s:
        able = scheduler.able(oldest, now)
        demand.longest_wait_s = now - oldest.queued_s
        demand.awaited = [replica.name for replica in able]
        demand.hold = limit or _shortage(oldest, able)


def _limit(scheduler: Scheduler, index: int, most: float) -> Hold | None:
    lane = scheduler.lanes[index]
    if lane.running >= lane.concurrency.enforced:
        return "lane_concurrency"
    long_running = scheduler.running - scheduler.lanes[0].running
    # Longer lanes leave the last place to the shortest.
    if scheduler.running >= most or (index and long_running and long_running + 1 >= most):
        return "global_concurrency"
    return None


def _shortage(ticket: Ticket, able: list[Replica]) -> Hold:
    if not able:
        return "no_replica"
    for replica in able:
        is_long, room = ticket.lane > 0, replica.capacity
        if _has_slot(replica, ticket) and not replica.has_room(
            is_long, ticket.slots, ticket.tokens
        ):
            return "max_batch_tokens" if room.tokens < room.memory_tokens else "kv_tokens"
    is_configured = all(replica.capacity.source == "configured" for replica in able)
    return "max_concurrency" if is_configured else "slots"


def _has_slot(replica: Replica, ticket: Ticket) -> bool:
    most = replica.capacity.slots
    if ticket.lane and replica.short_room and replica.long_slots + ticket.slots >= most:
        return False
    return replica.slots + ticket.slots <= most
