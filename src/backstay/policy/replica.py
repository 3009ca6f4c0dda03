"""What the gateway knows of one replica, and whether a request fits on it now."""

import math
from typing import TYPE_CHECKING

from backstay.config.schema import Config
from backstay.config.schema import Replica as ReplicaConfig
from backstay.policy.breaker import Breaker
from backstay.policy.capacity import Capacity
from backstay.policy.domains import domains_of, site_of
from backstay.policy.limit import Limit
from backstay.records.engine import ServedModel
from backstay.records.status import ReplicaState

if TYPE_CHECKING:
    from backstay.policy.reservation import Reservation


class Replica:
    def __init__(self, own: ReplicaConfig, config: Config) -> None:
        limits = config.limits
        self.name = own.label
        self.pool = own.pool
        self.state: ReplicaState = "unknown"
        self.version = own.version
        self.domains = domains_of(own)
        self.site = site_of(self.domains)
        self.chosen_turn = -1  # so that equally idle replicas take requests in turn
        # Why it gets no new request although it is up, by who decided so.
        self.exclusions: dict[str, str] = {}
        # Kept through an outage, so that its models are unavailable rather than unheard of.
        self.models = {name: ServedModel(name, own.context_tokens) for name in own.models or ()}
        self.batch_limit = Limit(
            "max_batch_tokens", own.max_batch_tokens or limits.max_batch_tokens, limits.observe
        )
        self.capacity = Capacity(
            own.max_concurrency,
            self.batch_limit.enforced,
            tokens_are_its_own=bool(own.max_batch_tokens) and self.batch_limit.enforced < math.inf,
        )
        self.breaker = Breaker(config.breaker.threshold, config.breaker.cooldown)
        self.short_room = 0  # tokens kept for one short request, if longer lanes come here too
        self.slots = self.tokens = 0  # in flight
        self.long_slots = self.long_tokens = 0  # the part of those that longer lanes hold
        self.has_suspect = False
        self.reservations: list[Reservation] = []  # oldest first
        self.peak_slots = 0  # since the last reading of its load

    def reconfigure(self, fresh: "Replica") -> None:
        """Take the settings of `fresh`, and keep all that is known and in flight."""
        self.pool, self.version = fresh.pool, fresh.version
        self.domains, self.site = fresh.domains, fresh.site
        self.batch_limit, self.short_room = fresh.batch_limit, fresh.short_room
        self.capacity.reconfigure(fresh.capacity)
        self.breaker.threshold = fresh.breaker.threshold
        self.breaker.cooldown_s = fresh.breaker.cooldown_s

    @property
    def is_in_service(self) -> bool:
        return self.state == "ready" and not self.exclusions and self.breaker.state != "open"

    def has_room(self, is_long: bool, slots: int, tokens: int) -> bool:
        if not self.slots:
            return True
        capacity, room = self.capacity, self.short_room
        fits = self.tokens + tokens <= capacity.tokens
        if not room:
            return fits and self.slots + slots <= capacity.slots
        if self.tokens + tokens > capacity.memory_tokens:
            return False
        if not is_long:
            # Its own room is there even after long answers have grown past the cap.
            is_first = self.slots == self.long_slots and slots == 1 < capacity.slots
            has_slot = is_first or self.slots + slots <= capacity.slots
            return has_slot and (fits or self.is_within_short_room(tokens))
        if self.slots + slots > capacity.slots or self.long_slots + slots >= capacity.slots:
            return False
        if not self.long_slots and self.tokens <= room and tokens > capacity.tokens - room:
            return True  # too large to share, and steady short traffic never leaves it empty
        return fits and self.long_tokens + tokens <= capacity.tokens - room

    def is_within_short_room(self, tokens: int) -> bool:
        return self.tokens - self.long_tokens + tokens <= self.short_room

    @property
    def most_long_slots(self) -> float:
        """The most answers that one long request may ask for, and leave a short one its slot."""
        is_known = self.capacity.source != "learned"
        return max(1, self.capacity.slots - 1) if self.short_room and is_known else math.inf

    def hold(self, is_long: bool, slots: int, tokens: int) -> None:
        """Negative amounts let go."""
        self.slots += slots
        self.tokens += tokens
        if is_long:
            self.long_slots += slots
            self.long_tokens += tokens
        if self.slots > self.peak_slots:
            self.peak_slots = self.slots
