"""A throw-away gateway with simulated replicas and callers, all in the running event loop."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass

from backstay.config.schema import Replica
from backstay.drills.callers import ANSWER_S, ANSWER_TOKENS, Callers
from backstay.drills.finding import Finding, Unfit, is_out, until, watch
from backstay.drills.layout import Layout
from backstay.gateway.service import Gateway
from backstay.gateway.upstream import Pool
from backstay.records.status import ReplicaStatus
from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings

_START_S = 30.0
_BASELINE_S = 0.5  # for the first canaries, while the replicas are idle
_WARM_S = 2.25
_MOST_USUAL_LOAD = 32


def _loopback() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0))


@dataclass(frozen=True)
class Wiring:
    """How replicas and the gateway's port are made."""

    engine: Callable[[SimSettings], SimServer] = SimServer
    bind: Callable[[], socket.socket] = _loopback


@dataclass
class Stage:
    layout: Layout
    engines: dict[str, SimServer]
    gateway: Gateway
    callers: Callers
    limit_s: float  # to recover in
    load: float | None  # answers at once, if the operator chose that

    def replicas(self) -> dict[str, ReplicaStatus]:
        return {replica.name: replica for replica in self.gateway.status().replicas}

    def are_out(self, names: Collection[str]) -> bool:
        replicas = self.replicas()
        return all(is_out(replicas[name]) for name in names)

    async def warm_up(self, tokens: int = ANSWER_TOKENS) -> None:
        """Start the steady callers. Raises Unfit."""
        routes = self.layout.routes
        await until(lambda: all(r.state == "ready" for r in self.replicas().values()), _START_S)
        await asyncio.sleep(_BASELINE_S)
        if fault := await self.callers.learn(routes, tokens):
            raise Unfit(f"a request failed before any fault ({fault}); check the limits and lanes")
        self.callers.begin(routes, (self.load or self._usual_load()) / ANSWER_S, tokens)
        await asyncio.sleep(_WARM_S)

    async def watch(self, summary: str, victims: Collection[str]) -> Finding:
        finding, whole = Finding(summary), bool(self.load)
        await watch(finding, self.callers, lambda: self.are_out(victims), self.limit_s, whole=whole)
        return finding

    def most_running(self) -> float:
        """Of the first route's requests."""
        layout = self.layout
        return min(
            layout.room(layout.routes[0].replicas),
            layout.config.limits.global_concurrency or float("inf"),
            layout.lanes[0].concurrency.enforced,
        )

    def _usual_load(self) -> float:
        """Enough to keep replicas streaming, and too little to need more than one in four."""
        layout = self.layout
        room = min(layout.room(route.replicas) for route in layout.routes)
        load = min(2 * len(layout.replicas), _MOST_USUAL_LOAD, room / 4, self.most_running() / 4)
        return max(0.5, load)


@contextlib.asynccontextmanager
async def staged(
    layout: Layout, wiring: Wiring, limit_s: float, load: float | None
) -> AsyncIterator[Stage]:
    async with contextlib.AsyncExitStack() as stack:
        engines = {name: wiring.engine(layout.engine(name)) for name in layout.replicas}
        for engine in engines.values():
            await engine.start()
            stack.push_async_callback(engine.kill)
        config = layout.twin({name: engine.url for name, engine in engines.items()})
        gateway = Gateway(config, secret=secrets.token_bytes(32), record=lambda _: None)
        sock = wiring.bind()
        stack.callback(sock.close)
        url = f"http://127.0.0.1:{sock.getsockname()[1]}"
        await gateway.start(sock)
        stack.push_async_callback(gateway.stop, 0)
        callers = Callers(Pool(Replica(url=url)))
        stack.push_async_callback(callers.stop)
        yield Stage(layout, engines, gateway, callers, limit_s, load)
