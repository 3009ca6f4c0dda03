"""A large request's claim on one replica, so that smaller ones cannot starve it.

Others may pass it while they fit beside it, since then they cannot delay it. The shortest lane may
always pass into the room that is kept for it.
"""

from itertools import takewhile

from backstay.policy.replica import Replica
from backstay.policy.ticket import Ticket


class Reservation:
    __slots__ = ("replica", "spare_tokens", "ticket")

    def __init__(self, ticket: Ticket, replica: Replica) -> None:
        self.ticket = ticket
        self.replica = replica
        self.spare_tokens = replica.capacity.tokens - ticket.tokens if ticket.slots == 1 else 0
        replica.reservations.append(self)

    def end(self) -> None:
        self.replica.reservations.remove(self)


def may_pass(ticket: Ticket, replica: Replica) -> bool:
    has_own_room = not ticket.lane and replica.is_within_short_room(ticket.tokens)
    return all(
        ticket.tokens <= earlier.spare_tokens or (has_own_room and earlier.ticket.lane > 0)
        for earlier in _ahead_of(ticket, replica)
    )


def note_passing(ticket: Ticket, replica: Replica) -> None:
    ticket.passed = [(earlier, ticket.tokens) for earlier in _ahead_of(ticket, replica)]
    for earlier, tokens in ticket.passed:
        earlier.spare_tokens -= tokens


def note_leaving(ticket: Ticket) -> None:
    for earlier, tokens in ticket.passed or ():
        earlier.spare_tokens += tokens
    ticket.passed = None


def _ahead_of(ticket: Ticket, replica: Replica) -> list[Reservation]:
    return list(takewhile(lambda held: held.ticket is not ticket, replica.reservations))
