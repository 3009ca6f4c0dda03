"""Soft evidence never takes out the last replica, or more than half."""

from collections.abc import Iterable, Set

from backstay.policy.replica import Replica
from backstay.records.advice import DRAIN

UP = ("ready", "silent")
_LEAVING = frozenset({DRAIN, "removed"})  # exclusions that are an operator's choice


def serves(replica: Replica, yielding: Set[str] = frozenset()) -> bool:
    is_in = replica.state == "ready" and replica.exclusions.keys() <= yielding
    return is_in and replica.breaker.state == "closed"


def can_spare(own: Replica, replicas: Iterable[Replica], yielding: Set[str] = frozenset()) -> bool:
    """Whether at least half of each model's live replicas in its pool would still serve.

    `yielding` exclusions rest on lesser evidence, and will be lifted to make room.
    """
    if own.state not in UP:
        return True
    live = [
        replica
        for replica in replicas
        if replica.pool == own.pool
        and replica.state in UP
        and _LEAVING.isdisjoint(replica.exclusions)
    ]
    for name, model in own.models.items():
        if model.parent is None:
            holders = [replica for replica in live if name in replica.models]
            left = sum(other is not own and serves(other, yielding) for other in holders)
            if left * 2 < len(holders):
                return False
    return True
