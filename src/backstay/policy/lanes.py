"""Lanes: requests sorted by prompt size, each lane with its own limits and queue."""

from backstay.config.schema import Config
from backstay.config.schema import Lane as LaneConfig
from backstay.policy.fair_queue import FairQueue
from backstay.policy.limit import Limit
from backstay.policy.reservation import Reservation
from backstay.policy.ticket import Route, Ticket

# With no lanes configured, nothing that an engine would have queued should be refused.
_ONLY_LANE = LaneConfig(name="default", queue=4096)


class Lane:
    def __init__(self, own: LaneConfig, pools: set[str], config: Config) -> None:
        limits = config.limits
        self.name = own.name
        self.pools = pools
        self.size = Limit("max_input_tokens", own.max_input_tokens, own.observe, "lane.")
        self.concurrency = Limit("concurrency", own.concurrency, own.observe, "lane.")
        self._timeouts = (
            Limit("timeout", own.timeout, own.observe, "lane."),
            Limit("request_timeout", limits.request_timeout, limits.observe),
        )
        self.deadline_s = min(timeout.enforced for timeout in self._timeouts)
        self.observed_deadline_s = min(timeout.value for timeout in self._timeouts)
        self.queue_limit = own.queue
        self.queue = FairQueue(config.priority_ageing)
        # These have had their turn in the queue, and go before it.
        self.returning: dict[Ticket, None] = {}
        self.reservations: dict[Route, Reservation] = {}
        self.running = 0
        self.waiting = 0  # in the queue, returning or reserving
        self.queued_s: dict[tuple[str, int], float] = {}  # the latest, by model and priority
        self.shed = 0  # for lost capacity

    def reconfigure(self, fresh: "Lane") -> None:
        """Take the settings of `fresh`, and keep the requests."""
        fresh.queue, fresh.returning = self.queue, self.returning
        fresh.reservations = self.reservations
        fresh.running, fresh.waiting = self.running, self.waiting
        fresh.queued_s, fresh.shed = self.queued_s, self.shed
        for name, value in vars(fresh).items():
            setattr(self, name, value)

    def observe_duration(self, duration_s: float, observed: list[str]) -> None:
        for timeout in self._timeouts:
            timeout.refuses(duration_s, observed)


def build_lanes(config: Config) -> list[Lane]:
    """The shortest first."""
    lanes = sorted(config.lanes or [_ONLY_LANE], key=lambda lane: lane.max_input_tokens or 2**63)
    named = {lane.pool for lane in lanes} - {"default"}
    common = {replica.pool for replica in config.replicas if replica.pool not in named}
    return [Lane(lane, {lane.pool} if lane.pool else common, config) for lane in lanes]
