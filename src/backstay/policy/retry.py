"""Whether a request whose attempt failed is tried again."""

from backstay.config.schema import Retry
from backstay.policy.bucket import Bucket
from backstay.records.verdict import Verdict

SAME_REPLICA_PAUSE_S = 0.05
MOST_ATTEMPTS = 16

# Savings are capped, so that a long quiet spell cannot fund a storm.
_SAVED_S = 2
_SAVED_REQUESTS = 100

# An engine that answers with errors may be overloaded, and retries would add to that. Leaving a
# replica that is broken adds no work to the fleet, so it costs nothing.
_BUDGETED = frozenset({Verdict.FAILED, Verdict.BUSY})
_FREE = frozenset(
    {Verdict.BROKEN, Verdict.UNREACHABLE, Verdict.MISSING, Verdict.STALLED, Verdict.MOVED}
)


class RetryPolicy:
    def __init__(self, config: Retry, now: float) -> None:
        self.attempts = config.attempts
        self._share = config.budget
        capacity = config.min_per_second * _SAVED_S + config.budget * _SAVED_REQUESTS
        self._budget = Bucket(capacity, config.min_per_second, now)
        self._requests = 0

    def fund(self, requests: int, now: float) -> None:
        """`requests` counts all that there have been."""
        self._budget.spend(self._share * (self._requests - requests), now)
        self._requests = requests

    def allows(self, verdict: Verdict, fruitless: int, attempts: int, now: float) -> bool:
        """Spends from the budget if the answer is yes. `fruitless` attempts delivered nothing."""
        if fruitless >= self.attempts or attempts >= MOST_ATTEMPTS:
            return False
        if verdict in _BUDGETED and self._budget.level(now) >= 1:
            self._budget.spend(1, now)
            return True
        return verdict in _FREE
