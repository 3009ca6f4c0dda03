"""Under lost capacity, gives up on waiting requests of low priority for the sake of higher ones."""

from backstay.policy.breaker import EVERYBODY
from backstay.policy.lanes import Lane
from backstay.policy.replica import Replica
from backstay.policy.routing import YIELDING
from backstay.policy.ticket import PRIORITIES, Ticket

LOWEST_WAITS_S = 1.0
MIDDLE_WAITS_S = 5.0
_LATELY_S = 10.0


def is_out(replica: Replica, now: float) -> bool:
    if replica.exclusions.keys() - YIELDING or replica.state not in ("ready", "unknown"):
        return True
    return not replica.breaker.allows(EVERYBODY, now) or replica.breaker.state == "probing"


def forget_old(lane: Lane, now: float) -> None:
    lane.queued_s = {key: at_s for key, at_s in lane.queued_s.items() if now - at_s < _LATELY_S}


def victims(lane: Lane, model: str, now: float) -> list[Ticket]:
    """The lowest priority first. A request on its way back from a failed attempt is never one."""
    reserving = [held.ticket for held in lane.reservations.values()]
    waiting = [ticket for ticket in (*reserving, *lane.queue) if ticket.route[0] == model]
    # A higher priority passes through the queue too quickly to be found there.
    priorities = {p for p in PRIORITIES.values() if (model, p) in lane.queued_s}
    priorities |= {ticket.priority for ticket in waiting}
    priorities |= {ticket.priority for ticket in lane.returning if ticket.route[0] == model}
    if len(priorities) < 2:
        return []
    highest, lowest = min(priorities), max(priorities)
    places = lane.queue.places
    spared = {ticket for tenant, most in places.items() for ticket in lane.queue.of(tenant)[:most]}
    found = [
        ticket
        for ticket in waiting
        if ticket.priority > highest
        and ticket.accepts is None
        and ticket not in spared
        and not (ticket.is_provisioned and ticket in reserving)
        and now - ticket.queued_s
        >= (LOWEST_WAITS_S if ticket.priority == lowest else MIDDLE_WAITS_S)
    ]
    return sorted(found, key=lambda ticket: -ticket.priority)
