"""Soft evidence never takes out the last replica, or more than half."""

from collections.abc import Iterable

from backstay.policy.replica import Replica

UP = ("ready", "silent")


def can_spare(own: Replica, replicas: Iterable[Replica]) -> bool:
    """Whether at least half of each model's live replicas in its pool would still serve."""
    if own.state not in UP:
        return True
    live = [r for r in replicas if r.pool == own.pool and r.state in UP]
    for name, model in own.models.items():
        if model.parent is None:
            holders = [replica for replica in live if name in replica.models]
            left = sum(
                r is not own and not r.exclusions and r.breaker.state == "closed" for r in holders
            )
            if left * 2 < len(holders):
                return False
    return True
