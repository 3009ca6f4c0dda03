"""A token bucket: refill first, up to the capacity; then spend. Looking costs nothing."""

# Ten refills of 0.1 must add up to one.
_ROUNDING = 1e-9


class Bucket:
    __slots__ = ("_level", "_updated_s", "capacity", "per_second")

    def __init__(self, capacity: float, per_second: float, now: float) -> None:
        self.capacity = capacity
        self.per_second = per_second
        self._level = capacity
        self._updated_s = now

    def take_over(self, old: "Bucket", now: float) -> None:
        """Start from what another had left, so that a change of limit refills nothing."""
        self._level, self._updated_s = min(old.level(now), self.capacity), now

    def level(self, now: float) -> float:
        level = self._level + (now - self._updated_s) * self.per_second
        return level if level < self.capacity else self.capacity

    def wait_s(self, amount: float, now: float) -> float:
        """How long until `amount` can be spent. More than the capacity needs a full bucket."""
        lack = min(amount, self.capacity) - self.level(now)
        return lack / self.per_second if lack > _ROUNDING else 0.0

    def spend(self, amount: float, now: float) -> None:
        """The level may go below zero. A negative amount gives back."""
        self._level = self.level(now) - amount
        self._updated_s = now
