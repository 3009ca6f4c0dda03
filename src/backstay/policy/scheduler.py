"""Decides which waiting request runs next, and where.

A ticket goes from `submit` to a replica, at once or through its lane's queue, and ends in
`release`. Nothing here awaits or calls back: after any change, `dispatch` says who starts.
"""

from collections.abc import Mapping
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from backstay.config.schema import Config
from backstay.policy import routing, shedding
from backstay.policy.catalog import Catalog
from backstay.policy.kept_room import Choose, KeptRoom
from backstay.policy.lanes import Lane, build_lanes
from backstay.policy.limit import Limit
from backstay.policy.outages import Outages
from backstay.policy.placement import Placement
from backstay.policy.replica import Replica
from backstay.policy.reservation import Reservation, note_leaving, note_passing
from backstay.policy.ticket import Route, Ticket
from backstay.wire.refusal import Refusal, invalid

# A replica that is out for less than this costs those who wait for it nothing.
STRANDED_S = 3.0
_TOKENS = attrgetter("tokens")


class Scheduler:
    def __init__(self, config: Config) -> None:
        limits = config.limits
        self.replicas = [Replica(own, config) for own in config.replicas]
        self.lanes = build_lanes(config)
        self.catalog = Catalog(config, self.replicas, self.lanes)
        self.outages = Outages(self.replicas)
        self.placement = Placement(config, self.catalog, self.outages)
        self.kept = KeptRoom(self.catalog, self.placement, self.lanes)
        self._pick_router()
        self.running = self.waiting = 0
        self._concurrency = Limit("global_concurrency", limits.global_concurrency, limits.observe)
        self._turn = 0
        self._observes = bool(limits.observe) or any(lane.observe for lane in config.lanes)
        short, *longer = self.lanes
        for replica in self.replicas:
            if replica.pool in short.pools and any(replica.pool in lane.pools for lane in longer):
                replica.short_room = int(short.size.value) + (limits.max_output_tokens or 0)

    def reconfigure(self, config: Config, fresh: "Scheduler", replicas: list[Replica]) -> None:
        """Take the settings of `fresh`, which has as many lanes, and keep every ticket."""
        self.replicas = replicas
        for lane, fresh_lane in zip(self.lanes, fresh.lanes, strict=True):
            lane.reconfigure(fresh_lane)
        self._concurrency, self._observes = fresh._concurrency, fresh._observes
        self.catalog.reconfigure(config, replicas)
        self.outages.reconfigure(replicas)
        self.placement.reconfigure(config)
        self._pick_router()

    def promise(self, config: Config, now: float) -> None:
        """Keep room for the config's promised throughput."""
        self.kept.reconfigure(config, self._concurrency.enforced, now)
        self._pick_router()

    def roll_back(self, versions: Mapping[str, str]) -> None:
        """By model, and all that there are. It holds for waiting tickets too."""
        self.placement.roll_back(versions)
        self._pick_router()

    def submit(self, ticket: Ticket, now: float) -> Ticket | None:
        """Start a ticket (it then has a replica) or queue it. Returns one shed to make room.

        Raises Refusal.
        """
        lane = self.lanes[ticket.lane]
        if ticket.lane and ticket.slots > 1:
            self._check_answers(ticket, lane)
        if not lane.waiting and self._is_open(ticket.lane) and self._start(ticket, lane, now):
            return None
        self.kept.note_demand(ticket)
        if not self.able(ticket, now):
            raise unavailable(ticket.route[0])
        ticket.version = self.placement.version(self._candidates(ticket), ticket, now)
        lane.queued_s[ticket.route[0], ticket.priority] = now
        shed = None
        if lane.queue.size >= lane.queue_limit and not self._has_place(ticket, lane):
            shed = lane.queue.victim(ticket)
            if shed is None:
                if self._is_open(ticket.lane) and self._start(ticket, lane, now):
                    return None  # the queue is full of requests for other models
                raise Refusal(
                    "queue_full",
                    f"The {lane.name!r} lane already has {lane.queue.size} requests waiting. "
                    "Try again shortly.",
                    retry_after_s=1,
                )
            self.release(shed)
        lane.queue.push(ticket, now)
        self._count_waiting(lane, 1)
        return shed

    def start_spare(self, ticket: Ticket, now: float) -> bool:
        """Start a ticket only on room that nobody is waiting for, and never on a second version."""
        lane, ticket.is_spare = self.lanes[ticket.lane], True
        if not self.keeps_version(ticket, now):
            return False
        return not self.waiting and self._is_open(ticket.lane) and self._start(ticket, lane, now)

    def keeps_version(self, ticket: Ticket, now: float) -> bool:
        """Whether it would get the same version if it avoided no replica."""
        placement = self.placement
        return not placement.splits or placement.keeps_version(
            self._candidates(ticket), ticket, now
        )

    def resubmit(self, ticket: Ticket, now: float) -> None:
        """Put a released ticket at the head of its lane, for another attempt."""
        lane = self.lanes[ticket.lane]
        lane.returning[ticket] = None
        ticket.queued_s = now
        self._count_waiting(lane, 1)

    def acquit(self, ticket: Ticket) -> None:
        """A suspect has made progress, so its replica may take another."""
        if ticket.is_suspect and ticket.replica is not None:
            ticket.replica.has_suspect = False
        ticket.is_suspect = False

    def grow(self, ticket: Ticket, tokens: int) -> None:
        """A running request has produced more output."""
        if ticket.replica is not None:
            ticket.tokens += tokens
            ticket.replica.hold(ticket.lane > 0, 0, tokens)

    def release(self, ticket: Ticket, output_tokens: int = 0) -> None:
        """Let go of whatever the ticket holds: a place in a queue, or room on a replica."""
        lane, replica = self.lanes[ticket.lane], ticket.replica
        if replica is not None:
            replica.hold(ticket.lane > 0, -ticket.slots, -ticket.tokens)
            if ticket.is_suspect:
                replica.has_suspect = False
            ticket.replica = None
            lane.running -= 1
            self.running -= 1
            if ticket.passed:
                note_leaving(ticket)
            if lane.queue.size:
                lane.queue.charge(ticket, output_tokens)
        elif ticket in lane.returning:
            del lane.returning[ticket]
            self._count_waiting(lane, -1)
        elif (reservation := lane.reservations.get(ticket.line)) and reservation.ticket is ticket:
            lane.reservations.pop(ticket.line).end()
            self._count_waiting(lane, -1)
        elif lane.queue.remove(ticket):
            self._count_waiting(lane, -1)

    def dispatch(self, now: float) -> list[Ticket]:
        """Start every waiting ticket that now has room."""
        started: list[Ticket] = []
        # A flood of short requests must not shut a longer lane out, so one with nothing running
        # starts one first. It still cannot take the short lane's room.
        for index, lane in enumerate(self.lanes):
            if index and not lane.running:
                self._dispatch_lane(index, started, now, most=1)
        for index in range(len(self.lanes)):
            self._dispatch_lane(index, started, now, most=self.waiting)
        return started

    def stranded(self, now: float) -> list[Ticket]:
        """Waiting tickets that for a while no replica could have served, even with room."""
        found = []
        for lane in self.lanes:
            reserving = (held.ticket for held in lane.reservations.values())
            for ticket in (*lane.returning, *reserving, *lane.queue):
                if self.able(ticket, now):
                    ticket.unable_s = None
                elif ticket.unable_s is None:
                    ticket.unable_s = now
                elif now - ticket.unable_s >= STRANDED_S:
                    found.append(ticket)
        return found

    def shed(self, now: float) -> list[Ticket]:
        """Waiting tickets to refuse for lost capacity. Call it regularly: it also ends ageing
        for a model that is short of replicas, and starts it again."""
        found = []
        for index, lane in enumerate(self.lanes):
            shedding.forget_old(lane, now)
            models = {model for model, _ in lane.queued_s}
            models.update(ticket.route[0] for ticket in lane.queue)
            short = lane.queue.unaged = {m for m in models if self._is_short(m, index, now)}
            found += [ticket for model in short for ticket in shedding.victims(lane, model, now)]
        return found

    def able(self, ticket: Ticket, now: float) -> list[Replica]:
        return routing.able(self._candidates(ticket), ticket, now)

    def _eligible(self, ticket: Ticket, now: float) -> list[Replica]:
        return self.placement.eligible(self._candidates(ticket), ticket, now)

    def _pick_router(self) -> None:
        """Once, so that a fleet with no domain, split or promise pays nothing (benchmarks/cost)."""
        choose: Choose = self.placement.choose if self.placement.is_needed else routing.choose
        self._choose = partial(self.kept.choose, choose) if self.kept.promises else choose

    def _has_place(self, ticket: Ticket, lane: Lane) -> bool:
        return self.kept.promise_of(ticket) is not None and lane.queue.has_place(ticket.caller[0])

    def _is_short(self, model: str, lane: int, now: float) -> bool:
        """Whether a replica that would be taking this traffic is out."""
        pools, split = self.lanes[lane].pools, self.placement.split_of(model)
        # One that has been down since the start has not said what it serves.
        is_sole = self.catalog.is_only_model(model)
        return any(
            (model in replica.models or (is_sole and replica.state == "down"))
            and (shedding.is_out(replica, now) or replica in self.outages.cut_off)
            for replica in self.replicas
            if replica.pool in pools and (split is None or split.share(replica.version))
        )

    def _check_answers(self, ticket: Ticket, lane: Lane) -> None:
        candidates = self._candidates(ticket)
        most = max((replica.most_long_slots for replica in candidates), default=ticket.slots)
        if ticket.slots > most:
            message = f"The {lane.name!r} lane runs at most {most} answers for one request"
            raise invalid(f"{message}, and this asks for {ticket.slots}. Split it.", "n")

    def _count_waiting(self, lane: Lane, change: int) -> None:
        lane.waiting += change
        self.waiting += change

    def _candidates(self, ticket: Ticket) -> list[Replica]:
        return self.catalog.serving.get((ticket.route[0], ticket.lane), [])

    def _is_open(self, index: int) -> bool:
        lane, most = self.lanes[index], self._concurrency.enforced
        if lane.running >= lane.concurrency.enforced or self.running >= most:
            return False
        if not index:
            return True
        long_running = self.running - self.lanes[0].running
        return not long_running or long_running + 1 < most

    def _dispatch_lane(self, index: int, started: list[Ticket], now: float, most: int) -> None:
        lane = self.lanes[index]
        if not lane.waiting:
            return
        most += len(started)
        for ticket in (*lane.returning, *(held.ticket for held in lane.reservations.values())):
            if len(started) < most and self._is_open(index) and self._start(ticket, lane, now):
                if lane.returning.pop(ticket, False) is False:
                    lane.reservations.pop(ticket.line).end()
                self._count_waiting(lane, -1)
                started.append(ticket)
        for route, held in lane.reservations.items():
            able = self._eligible(held.ticket, now)
            if able and held.replica not in able:
                held.end()
                lane.reservations[route] = Reservation(held.ticket, min(able, key=_TOKENS))
        for tenant in self.kept.promises:
            while len(started) < most and (promised := self._start_promised(tenant, index, now)):
                started.append(promised)
        blocked: set[Route] = set()
        while len(started) < most and self._is_open(index):
            head = lane.queue.head(blocked, now)
            if head is None:
                return
            if self._start(head, lane, now):
                lane.queue.serve(head)
                self._count_waiting(lane, -1)
                started.append(head)
            elif not self._reserve(head, lane, now):
                blocked.add(head.line)

    def _start_promised(self, tenant: str, index: int, now: float) -> Ticket | None:
        """Out of turn, since nobody else may have that room."""
        lane = self.lanes[index]
        for head in lane.queue.heads_of(tenant) if self._is_open(index) else ():
            if self.kept.may_claim(head) and self._start(head, lane, now):
                lane.queue.serve(head)
                self._count_waiting(lane, -1)
                return head
        return None

    def _reserve(self, ticket: Ticket, lane: Lane, now: float) -> bool:
        """Step a request that is too large for the room there is out of the others' way."""
        if ticket.line in lane.reservations:
            return False
        eligible = self._eligible(ticket, now)
        if self.kept.promises:
            eligible = self.kept.open_to_others(eligible, replace(ticket, slots=1, tokens=1))
        open_to_small = [r for r in eligible if r.has_room(ticket.lane > 0, 1, 1)]
        if not open_to_small:
            return False
        replica = min(open_to_small, key=_TOKENS)
        lane.reservations[ticket.line] = Reservation(ticket, replica)
        lane.queue.serve(ticket)
        return True

    def _start(self, ticket: Ticket, lane: Lane, now: float) -> bool:
        replica = self._choose(self._candidates(ticket), ticket, self._turn, now)
        if replica is None:
            return False
        if replica.reservations:
            note_passing(ticket, replica)
        ticket.replica = replica
        replica.has_suspect |= ticket.is_suspect
        replica.hold(ticket.lane > 0, ticket.slots, ticket.tokens)
        replica.breaker.enter(ticket, ticket.caller)
        self._turn += 1
        lane.running += 1
        self.running += 1
        if self._observes:  # an enforced limit would have stopped the start
            lane.concurrency.refuses(lane.running, ticket.observed)
            self._concurrency.refuses(self.running, ticket.observed)
            if replica.slots > ticket.slots:
                replica.batch_limit.refuses(replica.tokens, ticket.observed)
        return True


def unavailable(model: str) -> Refusal:
    message = f"No replica can serve {model!r} now. Try again shortly."
    return Refusal("unavailable", message, retry_after_s=1)
