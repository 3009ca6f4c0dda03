"""Lanes: requests sorted by prompt size, each lane with its own limits and queue."""

from backstay.config.schema import Config
from backstay.config.schema import Lane as LaneConfig
from backstay.policy.fair_queue import FairQueue, Route
from backstay.policy.limit import Limit
from backstay.policy.replica import Replica
from backstay.policy.ticket import Ticket

# With no lanes configured, nothing that an engine would have queued should be refused.
_ONLY_LANE = LaneConfig(name="default", queue=4096)


class Reservation:
    """A large request's claim on one replica, so that small ones cannot starve it."""

    __slots__ = ("replica", "spare_tokens", "ticket")

    def __init__(self, ticket: Ticket, replica: Replica) -> None:
        self.ticket = ticket
        self.replica = replica
        # Others may pass while they fit beside it, since then they cannot delay it.
        self.spare_tokens = replica.capacity.tokens - ticket.tokens if ticket.slots == 1 else 0


class Lane:
    def __init__(self, own: LaneConfig, pools: set[str], ageing_s: float) -> None:
        self.name = own.name
        self.pools = pools
        self.size = Limit("max_input_tokens", own.max_input_tokens, own.observe, "lane.")
        self.concurrency = Limit("concurrency", own.concurrency, own.observe, "lane.")
        self.timeout = Limit("timeout", own.timeout, own.observe, "lane.")
        self.queue_limit = own.queue
        self.queue = FairQueue(ageing_s)
        # These have had their turn in the queue, and go before it.
        self.returning: dict[Ticket, None] = {}
        self.reservations: dict[Route, Reservation] = {}
        self.running = 0

    @property
    def waiting(self) -> int:
        return self.queue.size + len(self.returning) + len(self.reservations)


def build_lanes(config: Config) -> list[Lane]:
    """The shortest first."""
    lanes = sorted(config.lanes or [_ONLY_LANE], key=lambda lane: lane.max_input_tokens or 2**63)
    named = {lane.pool for lane in lanes} - {"default"}
    common = {replica.pool for replica in config.replicas if replica.pool not in named}
    return [
        Lane(lane, {lane.pool} if lane.pool else common, config.priority_ageing) for lane in lanes
    ]
