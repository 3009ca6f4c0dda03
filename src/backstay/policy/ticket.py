"""One request as the queues and the scheduler see it."""

from typing import Any

from backstay.policy.breaker import Caller
from backstay.policy.replica import Replica

PRIORITIES = {"high": 0, "normal": 1, "low": 2}


class Ticket:
    __slots__ = (
        *("avoid", "caller", "lane", "observed", "overtook", "owner", "priority"),
        *("queued_s", "replica", "route", "slots", "tokens"),
    )

    def __init__(self, owner: Any, caller: Caller, priority: int, observed: list[str]) -> None:
        self.owner = owner  # whatever the scheduler's user needs to carry on with it
        self.caller = caller
        self.priority = priority
        self.observed = observed
        self.lane = 0
        self.route = ("", 0)  # the model, and the least context length that will do
        self.slots = 1
        self.tokens = 0  # the prompt, plus the output so far
        self.queued_s = 0.0
        self.replica: Replica | None = None  # where it holds room
        self.avoid: tuple[Replica, ...] = ()
        self.overtook: Any = None  # the reservation that it was let past
