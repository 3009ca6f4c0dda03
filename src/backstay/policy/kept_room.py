"""Room that is kept for promised throughput. A fleet with no promise never comes here.

A ticket runs in kept room while its tenant holds less than it was granted. Every other ticket,
that tenant's too, shares the rest.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from backstay.config.schema import Config
from backstay.policy.allotment import Want, allot, most_kept, scaled
from backstay.policy.catalog import Catalog
from backstay.policy.lanes import Lane
from backstay.policy.placement import Placement
from backstay.policy.promise import Promise
from backstay.policy.replica import Replica
from backstay.policy.ticket import Ticket

Choose = Callable[[list[Replica], Ticket, int, float], Replica | None]


class KeptRoom:
    def __init__(self, catalog: Catalog, placement: Placement, lanes: list[Lane]) -> None:
        self._catalog, self._placement, self._lanes = catalog, placement, lanes
        self._config: Config | None = None
        self._most_running = math.inf
        self._intruder: Ticket | None = None  # the last to start that was too large for the rest
        self.promises: dict[str, Promise] = {}  # by tenant
        self.slots: Counter[Replica] = Counter()
        self.short: set[str] = set()  # tenants that were granted less than they want

    def reconfigure(self, config: Config, most_running: float, now: float) -> None:
        """What a promise has measured and holds is kept."""
        self._config, self._most_running = config, most_running
        before, self.promises = self.promises, {}
        for name, tenant in config.tenants.items():
            if tenant.provisioned is not None:
                promise = self.promises[name] = before.get(name) or Promise(name, now)
                promise.change(tenant.provisioned.tokens_per_second, now)
        self.plan()

    def plan(self) -> None:
        """Call when a pace or a replica has changed."""
        asked = {name: promise.wanted for name, promise in self.promises.items()}
        wanted = scaled(asked, most_kept(self._most_running))
        for promise in self.promises.values():
            promise.models, promise.granted = self._models(promise.tenant), 0
        parts = [
            (route, Want(name, replicas, math.ceil(wanted[name] * share)))
            for name, promise in self.promises.items()
            for route, replicas, share in self._groups(promise)
        ]
        kept, given = allot([want for _, want in parts])
        for replica in self.slots.keys() | kept.keys():
            replica.capacity.kept_slots = kept[replica]
        self.slots, self.short = kept, set()
        by_route: Counter[tuple[str, tuple[Replica, ...]]] = Counter()
        for (route, want), slots in zip(parts, given, strict=True):
            by_route[want.tenant, route] += slots
        tightest = min(most_kept(lane.concurrency.enforced) for lane in self._lanes)
        for (name, _), slots in by_route.items():
            promise = self.promises[name]
            promise.granted = max(promise.granted, min(slots, wanted[name]))
            if min(slots, wanted[name], tightest) < asked[name]:
                self.short.add(name)
        places = {name: promise.places for name, promise in self.promises.items()}
        for lane in self._lanes:
            lane.queue.places = places

    def promise_of(self, ticket: Ticket) -> Promise | None:
        promise = self.promises.get(ticket.caller[0])
        is_covered = promise and ticket.route[0] in promise.models and not ticket.is_spare
        return promise if is_covered else None

    def note_demand(self, ticket: Ticket) -> None:
        if (promise := self.promise_of(ticket)) and promise.is_owed():
            ticket.is_provisioned = True

    def note_waiting(self) -> None:
        """Call regularly, after a dispatch: whoever still waits may be owed a start."""
        for promise in self.promises.values():
            for lane in self._lanes if promise.is_owed() else ():
                reserving = (held.ticket for held in lane.reservations.values())
                for ticket in (*lane.returning, *reserving, *lane.queue.of(promise.tenant)):
                    ticket.is_provisioned |= self.promise_of(ticket) is promise

    def may_claim(self, ticket: Ticket) -> bool:
        if (promise := self.promise_of(ticket)) is None:
            return False
        others = [held for held in promise.holding() if held is not ticket]
        if sum(held.slots for held in others) + ticket.slots > promise.granted:
            return False
        most = most_kept(self._lanes[ticket.lane].concurrency.enforced)
        return most == math.inf or most > sum(
            held.lane == ticket.lane and held is not ticket for held in self._held()
        )

    def choose(
        self, otherwise: Choose, replicas: list[Replica], ticket: Ticket, turn: int, now: float
    ) -> Replica | None:
        """`otherwise` picks among those that the ticket may have. It must start if one is found."""
        if not ticket.queued_s:
            self.note_demand(ticket)
        eligible = self._placement.eligible(replicas, ticket, now)
        ticket.is_kept = False
        if not self.may_claim(ticket):
            found = otherwise(self.open_to_others(eligible, ticket), ticket, turn, now)
            if found is not None and self.slots[found] and self._is_too_large(found, ticket):
                self._intruder = ticket
            return found
        held = self._held_by_replica()
        own = [r for r in eligible if _slots(held.get(r, [])) < self.slots[r]]
        # While nobody waits it is routed like any other: near, balanced, and probing breakers.
        is_crowded = any(lane.waiting for lane in self._lanes)
        found = (
            otherwise(own if is_crowded else [], ticket, turn, now)
            or otherwise(eligible, ticket, turn, now)
            or next((r for r in own if self._fits_kept(r, ticket, held.get(r, []))), None)
        )
        if found is not None:
            ticket.is_kept = True
            self.promises[ticket.caller[0]].held[ticket] = None
        return found

    def open_to(self, replicas: list[Replica], ticket: Ticket) -> list[Replica]:
        """Those on which it would take no room that is kept for another."""
        if not self.promises or self.may_claim(ticket):
            return replicas
        return self.open_to_others(replicas, ticket)

    def open_to_others(self, replicas: list[Replica], ticket: Ticket) -> list[Replica]:
        held = self._held_by_replica()
        if ticket.replica is None and not self._is_under_limits(ticket, held):
            return []
        return [r for r in replicas if self._leaves_room(r, ticket, held.get(r, []))]

    def _is_under_limits(self, ticket: Ticket, held: dict[Replica, list[Ticket]]) -> bool:
        lane, most = self._lanes[ticket.lane], self._most_running
        limit = lane.concurrency.enforced
        if limit == most == math.inf:
            return True
        granted = sum(promise.granted for promise in self.promises.values())
        lanes = [own.lane for tickets in held.values() for own in tickets]
        if lane.running - lanes.count(ticket.lane) >= limit - min(granted, most_kept(limit)):
            return False
        running, left = sum(lane.running for lane in self._lanes) - len(lanes), most - granted
        long_running = running - self._lanes[0].running + lanes.count(0)
        return running < left and not (ticket.lane and 0 < long_running >= left - 1)

    def _leaves_room(self, replica: Replica, ticket: Ticket, held: list[Ticket]) -> bool:
        if not (kept := self.slots[replica]):
            return True
        capacity, others = replica.capacity, replica.slots - _slots(held)
        if (left := capacity.slots - kept) <= 0:
            return False
        if not others and self._is_too_large(replica, ticket):
            # It must run somewhere, and one at a time does no more harm than a lost replica.
            return self._intruder is None or self._intruder.replica is None
        if ticket.lane and replica.short_room:  # the shortest lane's slot is among what is left
            others_long = replica.long_slots - _slots([own for own in held if own.lane])
            if others_long and others_long + ticket.slots >= left:
                return False
        tokens = replica.tokens - sum(own.tokens for own in held) + ticket.tokens
        is_short = not ticket.lane and replica.is_within_short_room(ticket.tokens)
        fits = is_short or tokens <= capacity.tokens * left / capacity.slots
        return fits and others + ticket.slots <= left

    def _is_too_large(self, replica: Replica, ticket: Ticket) -> bool:
        capacity = replica.capacity
        left = capacity.slots - self.slots[replica]
        return ticket.slots > left or ticket.tokens > capacity.tokens * left / capacity.slots

    def _fits_kept(self, replica: Replica, ticket: Ticket, held: list[Ticket]) -> bool:
        """Its part is there even after others' answers have grown, or a large one has reserved."""
        capacity = replica.capacity
        part_tokens = capacity.tokens * self.slots[replica] / capacity.slots
        return (
            not (ticket.is_suspect and replica.has_suspect)
            and replica.slots + ticket.slots <= capacity.slots
            and replica.tokens + ticket.tokens <= capacity.memory_tokens
            and sum(own.tokens for own in held) + ticket.tokens <= part_tokens
        )

    def _held(self) -> Iterator[Ticket]:
        return (ticket for promise in self.promises.values() for ticket in promise.holding())

    def _held_by_replica(self) -> dict[Replica, list[Ticket]]:
        found: dict[Replica, list[Ticket]] = {}
        for ticket in self._held():
            assert ticket.replica is not None
            found.setdefault(ticket.replica, []).append(ticket)
        return found

    def _models(self, tenant: str) -> set[str]:
        assert self._config is not None
        own, models = self._config.tenants[tenant], self._catalog.models
        named = own.provisioned and own.provisioned.model
        names = [named] if named else models if own.models is None else own.models
        return {models[name].name for name in names if name in models}

    def _groups(
        self, promise: Promise
    ) -> Iterator[tuple[tuple[Replica, ...], list[Replica], float]]:
        """The replicas of each model and lane; those of one version among them; and its share."""
        seen = set()
        for model in sorted(promise.models):
            split = self._placement.split_of(model)
            for replicas in self._catalog.models[model].by_lane:
                route = tuple(replica for replica in replicas if replica.is_in_service)
                if not route or route in seen:
                    continue
                seen.add(route)
                versions = dict.fromkeys(replica.version for replica in route)
                shares = {version: split.share(version) for version in versions} if split else {}
                if not (total := sum(shares.values())):
                    yield route, list(route), 1
                for version, share in shares.items():
                    if share:
                        yield route, [r for r in route if r.version == version], share / total


def _slots(tickets: list[Ticket]) -> int:
    return sum(ticket.slots for ticket in tickets)
