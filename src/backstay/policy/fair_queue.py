"""A bounded queue that shares service by tokens: between tenants, then between a tenant's users.

Each tenant and user has an account of the tokens served to it while others waited, and the least
served goes next. An idle account banks nothing: it starts from the level of the last one served.
Priority comes first, and waiting raises it, so that nothing starves.

Tickets wait by route, so that a model with no room does not hold up the others.
"""

import heapq
import itertools
from collections.abc import Container, Iterator, Mapping

from backstay.policy.ticket import Route, Ticket

_MOST_IDLE_ACCOUNTS = 4096


class _Line:
    """One tenant's tickets for one route."""

    __slots__ = ("by_user", "tickets", "turns")

    def __init__(self) -> None:
        self.tickets: dict[Ticket, None] = {}  # oldest first
        self.by_user: dict[str, dict[Ticket, None]] = {}
        # (served, order, user). An account only grows, so a stale entry is mended at the top.
        self.turns: list[tuple[float, int, str]] = []


class _Share:
    """One tenant."""

    __slots__ = ("level", "lines", "priority", "served", "users", "waiting")

    def __init__(self, priority: int, served: int) -> None:
        self.priority = priority
        self.served = served
        self.level = 0.0  # where an idle user's account starts
        self.users: dict[str, float] = {}
        self.lines: dict[Route, _Line] = {}
        self.waiting = 0


class FairQueue:
    def __init__(self, ageing_s: float) -> None:
        self._ageing_s = ageing_s
        self._shares: dict[str, _Share] = {}
        self._level = 0  # the account of the last tenant served
        self._order = itertools.count()
        self.size = 0
        self.unaged: Container[str] = ()  # models for which waiting raises no priority
        self.places: Mapping[str, int] = {}  # by tenant, that nobody can take from it

    def __iter__(self) -> Iterator[Ticket]:
        lines = [line for share in self._shares.values() for line in share.lines.values()]
        return iter([ticket for line in lines for ticket in line.tickets])

    def of(self, tenant: str) -> list[Ticket]:
        """One tenant's tickets, oldest first on each route."""
        lines = share.lines.values() if (share := self._shares.get(tenant)) else ()
        return [ticket for line in lines for ticket in line.tickets]

    def heads_of(self, tenant: str) -> list[Ticket]:
        """Whose turn it is within one tenant, on each route. The longest wait is first."""
        if (share := self._shares.get(tenant)) is None:
            return []
        heads = [self._next_in(share, line)[1] for line in share.lines.values()]
        return sorted(heads, key=lambda ticket: ticket.queued_s)

    def has_place(self, tenant: str) -> bool:
        """Whether one of its own places is free, however full the queue is."""
        share = self._shares.get(tenant)
        return (share.waiting if share else 0) < self.places.get(tenant, 0)

    def reconfigure(self, ageing_s: float, priorities: Mapping[str, int]) -> None:
        self._ageing_s = ageing_s
        for tenant, share in self._shares.items():
            share.priority = priorities.get(tenant, share.priority)

    def push(self, ticket: Ticket, now: float) -> None:
        tenant, user = ticket.caller
        share = self._shares.get(tenant)
        if share is None:
            share = self._shares[tenant] = _Share(ticket.priority, self._level)
        line = share.lines.get(ticket.line) or share.lines.setdefault(ticket.line, _Line())
        if user not in line.by_user:
            line.by_user[user] = {}
            served = share.users[user] = max(share.users.get(user, 0), share.level)
            heapq.heappush(line.turns, (served, next(self._order), user))
        line.by_user[user][ticket] = line.tickets[ticket] = None
        ticket.queued_s = now
        share.waiting += 1
        self.size += 1

    def head(self, blocked: Container[Route], now: float) -> Ticket | None:
        """Whose turn it is, among the routes that are not blocked."""
        best, best_rank = None, None
        for share in self._shares.values():
            for route, line in share.lines.items():
                if route in blocked:
                    continue
                waited_s = now - next(iter(line.tickets)).queued_s
                lift = 0 if route[0] in self.unaged else int(waited_s / self._ageing_s)
                priority = max(0, share.priority - lift)
                user_served, ticket = self._next_in(share, line)
                rank = (priority, share.served, user_served, ticket.queued_s)
                if best_rank is None or rank < best_rank:
                    best, best_rank = ticket, rank
        return best

    def serve(self, ticket: Ticket) -> None:
        """Take a ticket out for its turn, and charge its prompt."""
        tenant, user = ticket.caller
        share = self._shares[tenant]
        if not ticket.is_kept:
            self._level = share.served = max(self._level, share.served)
        # The level creeps up with each turn, or a stream of new names would keep it still, and
        # whoever had been served once would wait for ever.
        users = len(share.lines[ticket.line].by_user)
        share.level = max(share.level + max(1, ticket.tokens) / (users + 1), share.users[user])
        self.charge(ticket, ticket.tokens)
        self.remove(ticket)

    def charge(self, ticket: Ticket, tokens: int) -> None:
        tenant, user = ticket.caller
        if (share := self._shares.get(tenant)) is not None:
            if not ticket.is_kept:  # what was promised is not part of its share
                share.served += max(1, tokens)
            share.users[user] = share.users.get(user, share.level) + max(1, tokens)
            self._forget_idle_users(share)

    def remove(self, ticket: Ticket) -> bool:
        """False if it was not waiting here."""
        tenant, user = ticket.caller
        share = self._shares.get(tenant)
        line = share.lines.get(ticket.line) if share else None
        if share is None or line is None or ticket not in line.tickets:
            return False
        del line.tickets[ticket], line.by_user[user][ticket]
        if not line.by_user[user]:
            del line.by_user[user]
        if not line.tickets:
            del share.lines[ticket.line]
        elif len(line.turns) > 2 * len(line.by_user) + 16:
            line.turns = [(share.users[name], next(self._order), name) for name in line.by_user]
            heapq.heapify(line.turns)
        share.waiting -= 1
        self.size -= 1
        if not self.size:  # with nobody waiting, nobody is owed anything
            self._shares.clear()
            self._level = 0
        else:
            self._forget_idle_users(share)
        return True

    def victim(self, newcomer: Ticket) -> Ticket | None:
        """Who gives up a place to `newcomer` when the queue is full, if anyone does.

        The lowest priority goes first. Among equals it is whoever holds the most places, so that
        a flood cannot keep others out of the queue.
        """
        tenant, user = newcomer.caller
        waiting = [s for name, s in self._shares.items() if s.waiting > self.places.get(name, 0)]
        own = self._shares.get(tenant) or _Share(newcomer.priority, 0)
        worst = max(waiting, key=lambda share: (share.priority, share.waiting), default=own)
        if (worst.priority, worst.waiting) > (own.priority, own.waiting + 1):
            return next(reversed(self._longest(worst)))
        if own.waiting == sum(len(line.by_user) for line in own.lines.values()):
            return None
        longest = self._longest(own)
        held = sum(len(line.by_user.get(user, ())) for line in own.lines.values())
        return next(reversed(longest)) if len(longest) > held + 1 else None

    @staticmethod
    def _longest(share: _Share) -> dict[Ticket, None]:
        return max((own for line in share.lines.values() for own in line.by_user.values()), key=len)

    def _next_in(self, share: _Share, line: _Line) -> tuple[float, Ticket]:
        while True:
            served, _, user = line.turns[0]
            if user not in line.by_user:
                heapq.heappop(line.turns)
            elif served != share.users[user]:
                heapq.heapreplace(line.turns, (share.users[user], next(self._order), user))
            else:
                return served, next(iter(line.by_user[user]))

    @staticmethod
    def _forget_idle_users(share: _Share) -> None:
        if len(share.users) > 2 * share.waiting + _MOST_IDLE_ACCOUNTS:
            lines = share.lines.values()
            share.users = {user: share.users[user] for line in lines for user in line.by_user}
