"""Chooses the replica for a request: of those with room, the one with fewest tokens in flight."""

from operator import attrgetter

from backstay.policy import canary_idling
from backstay.policy.ejection import SLOW
from backstay.policy.replica import Replica
from backstay.policy.reservation import may_pass
from backstay.policy.ticket import Ticket

# The best of this many is as good as the best of a thousand, and costs the same in any fleet.
_MOST_COMPARED = 16
YIELDING = {canary_idling.SOURCE, SLOW}  # exclusions that give way where no other could serve
# A state, and the exclusions put up with. A later tier serves only what no earlier one could.
_TIERS: tuple[tuple[str, set[str]], ...] = (
    ("ready", set()),
    ("ready", {canary_idling.SOURCE}),
    ("ready", YIELDING),
    ("silent", set()),
)
_TOKENS = attrgetter("tokens")


def able(replicas: list[Replica], ticket: Ticket, now: float) -> list[Replica]:
    """Those that could serve the request if they had room."""
    for state, exclusion in _TIERS:
        found = [
            replica
            for replica in replicas
            if replica.state == state
            and replica.exclusions.keys() <= exclusion
            and _serves(replica, ticket, now)
        ]
        if found:
            return found
    return []


def choose(replicas: list[Replica], ticket: Ticket, turn: int, now: float) -> Replica | None:
    """`turn` rotates the search, so that equally idle replicas take requests in turn."""
    if not replicas:
        return None
    count = len(replicas)
    turn %= count
    best, compared = replicas[turn], count if count < _MOST_COMPARED else _MOST_COMPARED
    # Counted from the end, so that it wraps. Slices and `min` cost more (benchmarks/cost).
    for index in range(turn + 1 - count, turn + compared - count):
        if replicas[index].tokens < best.tokens:
            best = replicas[index]
    if (
        best.state == "ready"
        and not best.exclusions
        and _serves(best, ticket, now)
        and takes(best, ticket)
    ):
        return best
    others = able(replicas[turn:] + replicas[:turn], ticket, now)
    return min((other for other in others if takes(other, ticket)), key=_TOKENS, default=None)


def takes(replica: Replica, ticket: Ticket) -> bool:
    if replica.reservations and not may_pass(ticket, replica):
        return False
    if ticket.is_suspect and replica.has_suspect:
        return False
    return replica.has_room(ticket.lane > 0, ticket.slots, ticket.tokens)


def _serves(replica: Replica, ticket: Ticket, now: float) -> bool:
    if replica in ticket.avoid:
        return False
    if ticket.accepts is not None and not ticket.accepts(replica):
        return False
    if ticket.lane and ticket.slots > 1 and ticket.slots > replica.most_long_slots:
        return False
    model, context = ticket.route
    if context and (replica.models[model].context_tokens or context) < context:
        return False
    return replica.breaker.allows(ticket.caller, now)
