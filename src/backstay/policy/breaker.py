"""A replica's breaker.

Consecutive failed requests open it. After the cool-down one request probes the replica: its
success closes the breaker, its failure opens it again, and any other ending frees its place.

Some requests make a healthy engine answer 500. So while every counted failure is such an answer
to one user, or to one tenant, the breaker is open for that user or tenant alone.
"""

from backstay.records.status import BreakerState

# (tenant, user). A prefix of it names a whole tenant, and the empty one everybody.
Caller = tuple[str, ...]
EVERYBODY: Caller = ()


class Breaker:
    __slots__ = ("_failures", "_opened_s", "_probe", "_scope", "cooldown_s", "threshold")

    def __init__(self, threshold: int, cooldown_s: float) -> None:
        self.threshold = threshold
        self.cooldown_s = cooldown_s
        self._failures = 0
        self._scope = EVERYBODY
        self._opened_s: float | None = None
        self._probe: object = None

    @property
    def state(self) -> BreakerState:
        return "closed" if self._opened_s is None else "probing" if self._probe else "open"

    def allows(self, caller: Caller, now: float) -> bool:
        if self._opened_s is None or not self._covers(caller):
            return True
        return self._probe is None and now >= self._opened_s + self.cooldown_s

    def enter(self, request: object, caller: Caller) -> None:
        """A request that `allows` let in has been sent."""
        if self._opened_s is not None and self._covers(caller):
            self._probe = request

    def is_probe(self, request: object) -> bool:
        return self._probe is request

    def succeed(self, request: object) -> None:
        # A request from before the breaker opened says nothing about the replica now.
        if self._failures and (self._opened_s is None or self._probe is request or self._scope):
            self.reset()

    def reset(self) -> None:
        self._failures, self._opened_s, self._probe = 0, None, None

    def fail(self, request: object, culprit: Caller, now: float) -> None:
        if self._failures:
            while culprit != self._scope[: len(culprit)]:
                culprit = culprit[:-1]
        self._scope = culprit
        self._failures += 1
        if self._probe is request or (self._opened_s is None and self._failures >= self.threshold):
            self._opened_s, self._probe = now, None

    def leave(self, request: object) -> None:
        if self._probe is request:
            self._probe = None

    def _covers(self, caller: Caller) -> bool:
        return caller[: len(self._scope)] == self._scope
