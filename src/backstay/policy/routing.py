"""Chooses the replica for a request: of those with room, the one with fewest tokens in flight."""

from operator import attrgetter

from backstay.policy.lanes import Reservation
from backstay.policy.replica import Replica
from backstay.policy.ticket import Ticket

# The best of this many is as good as the best of a thousand, and costs the same in any fleet.
_MOST_COMPARED = 16
_TOKENS = attrgetter("tokens")


def able(replicas: list[Replica], ticket: Ticket, now: float) -> list[Replica]:
    """Those that could serve the request if they had room."""
    ready = [replica for replica in replicas if _serves(replica, "ready", ticket, now)]
    return ready or [replica for replica in replicas if _serves(replica, "silent", ticket, now)]


def choose(
    replicas: list[Replica], ticket: Ticket, reservation: Reservation | None, turn: int, now: float
) -> Replica | None:
    """`turn` rotates the search, so that equally idle replicas take requests in turn."""
    if not replicas:
        return None
    kept = reservation.replica if reservation and ticket.tokens > reservation.spare_tokens else None
    turn %= len(replicas)
    nearby = replicas[turn : turn + _MOST_COMPARED]
    nearby += replicas[: min(turn, _MOST_COMPARED - len(nearby))]
    best, size = min(nearby, key=_TOKENS), (ticket.lane > 0, ticket.slots, ticket.tokens)
    if _serves(best, "ready", ticket, now) and best is not kept and best.has_room(*size):
        return best
    others = able(replicas[turn:] + replicas[:turn], ticket, now)
    roomy = [replica for replica in others if replica is not kept and replica.has_room(*size)]
    return min(roomy, key=_TOKENS, default=None)


def _serves(replica: Replica, state: str, ticket: Ticket, now: float) -> bool:
    if replica.state != state or replica in ticket.avoid:
        return False
    model, context = ticket.route
    if context and (replica.models[model].context_tokens or context) < context:
        return False
    return replica.breaker.allows(ticket.caller, now)
