"""Chooses the replica for a request: of those with room, the one with fewest tokens in flight."""

from backstay.policy.lanes import Reservation
from backstay.policy.replica import Replica
from backstay.policy.ticket import Ticket

# The best of this many is as good as the best of a thousand, and costs the same in any fleet.
_MOST_COMPARED = 16


def able(replicas: list[Replica], ticket: Ticket, now: float) -> list[Replica]:
    """Those that could serve the request if they had room."""
    ready = [replica for replica in replicas if _serves(replica, "ready", ticket, now)]
    return ready or [replica for replica in replicas if _serves(replica, "silent", ticket, now)]


def choose(
    replicas: list[Replica], ticket: Ticket, reservation: Reservation | None, turn: int, now: float
) -> Replica | None:
    """`turn` rotates the search, so that equally idle replicas take requests in turn."""
    kept = reservation.replica if reservation and ticket.tokens > reservation.spare_tokens else None
    is_long, slots, tokens = ticket.lane > 0, ticket.slots, ticket.tokens
    count = len(replicas)
    for state in ("ready", "silent"):
        best, compared, any_serves = None, 0, False
        for offset in range(turn, turn + count):
            replica = replicas[offset % count]
            if best is not None and replica.tokens >= best.tokens:
                compared += 1
            elif _serves(replica, state, ticket, now):
                any_serves = True
                if replica is not kept and replica.has_room(is_long, slots, tokens):
                    best, compared = replica, compared + 1
            if compared >= _MOST_COMPARED or (best is not None and not best.tokens):
                break
        if any_serves:
            return best
    return None


def _serves(replica: Replica, state: str, ticket: Ticket, now: float) -> bool:
    if replica.state != state or replica in ticket.avoid:
        return False
    model, context = ticket.route
    if context and (replica.models[model].context_tokens or context) < context:
        return False
    return replica.breaker.allows(ticket.caller, now)
