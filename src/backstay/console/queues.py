"""Remembers each model's recent queue, so that a verdict can tell growing from draining."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from backstay.policy.bottleneck import judge, pressure
from backstay.records.bottleneck import Bottleneck
from backstay.records.status import GatewayStatus

SAMPLE_S = 2.5
SAMPLES = 4


class Queues:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, dict[str, int]]] = deque(maxlen=SAMPLES)

    async def watch(self, ask_gateway: Callable[[], Awaitable[GatewayStatus | None]]) -> None:
        while True:
            self.note(await ask_gateway(), time.monotonic())
            await asyncio.sleep(SAMPLE_S)

    def note(self, gateway: GatewayStatus | None, now: float) -> None:
        if gateway is None:
            self._samples.clear()
            return
        seen = {model.name: pressure(model, gateway.replicas) for model in gateway.models}
        self._samples.append((now, {name: p.queued + p.engine_waiting for name, p in seen.items()}))

    def bottlenecks(self, gateway: GatewayStatus, now: float) -> list[Bottleneck]:
        before_s = now - self._samples[0][0] if self._samples else 0.0
        return [
            judge(model.name, pressure(model, gateway.replicas, self._of(model.name), before_s))
            for model in gateway.models
        ]

    def _of(self, model: str) -> tuple[int, ...]:
        return tuple(queues.get(model, 0) for _, queues in self._samples)
