"""One request as the queues and the scheduler see it."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from backstay.policy.breaker import Caller
from backstay.policy.replica import Replica

PRIORITIES = {"high": 0, "normal": 1, "low": 2}

# Tickets that wait for the same replicas: a model, a context length and, in a split, a version.
Route = tuple[str, int] | tuple[str, int, str]


class Ticket(Struct, eq=False):
    caller: Caller
    priority: int
    session: str = ""
    owner: Any = None  # whatever the scheduler's user needs to carry on with it
    observed: list[str] = []
    lane: int = 0
    route: tuple[str, int] = ("", 0)  # the model, and the least context length that will do
    slots: int = 1
    tokens: int = 0  # the prompt, plus the output so far
    queued_s: float = 0.0
    replica: Replica | None = None  # where it holds room
    avoid: tuple[Replica, ...] = ()  # those that it has failed on
    accepts: Callable[[Replica], bool] | None = None  # for half an answer, those that can finish it
    passed: list[tuple[Any, int]] | None = None  # reservations, and the tokens it took from each
    unable_s: float | None = None  # since when no replica could have served it
    is_suspect: bool = False  # of crashing an engine, until it makes progress
    is_provisioned: bool = False  # within its tenant's promised throughput
    is_kept: bool = False  # it runs in the room that is kept for that promise
    is_spare: bool = False  # a hedge's second attempt
    draw: str = ""  # picks its version, if it has no session or user
    version: str = ""  # that it queued for

    @property
    def line(self) -> Route:
        return (*self.route, self.version) if self.version else self.route
