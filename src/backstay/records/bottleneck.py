"""What holds a model back, and the numbers that say so. `None` means unknown."""

from typing import Literal

from msgspec import Struct

from backstay.records.status import Hold

Bound = Literal["fine", "memory-bound", "compute-bound", "limited", "unknown"]


class Pressure(Struct, frozen=True, kw_only=True):
    replicas_ready: int
    running: int
    queued: int  # in the gateway
    engine_waiting: int = 0  # in those of its engines that say
    longest_wait_s: float = 0.0  # in the gateway
    queue_before: tuple[int, ...] = ()  # both queues together, oldest first
    before_s: float = 0.0  # how long ago the first of those was
    kv_use: float | None = None  # the mean of the replicas that the queue waits for
    hold: Hold | None = None


class Bottleneck(Struct):
    model: str
    verdict: Bound
    sentence: str  # the verdict, its numbers and what to do
    action: str
    pressure: Pressure
