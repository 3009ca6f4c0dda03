"""A throw-away gateway with simulated replicas and callers, all in the running event loop."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field

from backstay.config.schema import Replica
from backstay.drills.callers import ANSWER_S, ANSWER_TOKENS, Callers
from backstay.drills.layout import Layout
from backstay.gateway.service import Gateway
from backstay.gateway.upstream import Pool
from backstay.policy import canary_idling
from backstay.records.status import ReplicaStatus
from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings

CALM_S = 3.0  # with no trouble, after which callers have recovered
_STEP_S = 0.05
_START_S = 30.0
_BASELINE_S = 0.5  # for the first canaries, while the replicas are idle
_WARM_S = 2.25
_MOST_USUAL_LOAD = 32


class NotApplicable(Exception):
    """The message says what the layout lacks."""


class Unfit(Exception):
    """The fleet failed before any fault. The message says how."""


def _loopback() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0))


@dataclass(frozen=True)
class Wiring:
    """How replicas and the gateway's port are made."""

    engine: Callable[[SimSettings], SimServer] = SimServer
    bind: Callable[[], socket.socket] = _loopback


@dataclass
class Finding:
    summary: str
    detect_s: float | None = None
    recover_s: float | None = None
    failures: list[str] = field(default_factory=list)
    excused: str = ""  # a cause of lost answers that no setting could prevent


@dataclass
class Stage:
    layout: Layout
    engines: dict[str, SimServer]
    gateway: Gateway
    callers: Callers
    limit_s: float  # to recover in
    load: float | None  # answers at once, if the operator chose that

    @staticmethod
    def now() -> float:
        return asyncio.get_running_loop().time()

    def replicas(self) -> dict[str, ReplicaStatus]:
        return {replica.name: replica for replica in self.gateway.status().replicas}

    def are_out(self, names: Collection[str]) -> bool:
        replicas = self.replicas()
        return all(_is_out(replicas[name]) for name in names)

    async def until(self, condition: Callable[[], object], patience_s: float) -> bool:
        until_s = self.now() + patience_s
        while not condition():
            if self.now() >= until_s:
                return False
            await asyncio.sleep(_STEP_S)
        return True

    async def warm_up(self, tokens: int = ANSWER_TOKENS) -> None:
        """Start the steady callers. Raises Unfit."""
        routes = self.layout.routes
        await self.until(
            lambda: all(r.state == "ready" for r in self.replicas().values()), _START_S
        )
        await asyncio.sleep(_BASELINE_S)
        try:
            async with asyncio.timeout(_START_S + len(routes)):
                fault = await self.callers.learn(routes, tokens)
        except TimeoutError:
            fault = "no end"
        if fault:
            raise Unfit(f"a request failed before any fault ({fault}); check the limits and lanes")
        self.callers.begin(routes, (self.load or self._usual_load()) / ANSWER_S, tokens)
        await asyncio.sleep(_WARM_S)

    async def watch(self, summary: str, victims: Collection[str]) -> Finding:
        """From a fault that has just begun, until it was found and callers are calm again."""
        began_s, finding = self.now(), Finding(summary)

        def is_over() -> bool:
            now = self.now()
            if finding.detect_s is None and self.are_out(victims):
                finding.detect_s = now - began_s
            if finding.detect_s is None:
                return False
            # A fleet that is a little too small takes a while to show its queue.
            least_s = self.limit_s if self.load else finding.detect_s
            return now - max(began_s + least_s, self.callers.troubled_s) >= CALM_S

        is_calm = await self.until(is_over, self.limit_s + CALM_S + 2 * _STEP_S)
        if finding.detect_s is None:
            finding.failures.append(f"the fault was not found within {self.limit_s:g} s")
        troubled_s = self.callers.troubled_s
        if is_calm or troubled_s - began_s <= self.limit_s:
            finding.recover_s = max(0.0, troubled_s - began_s)
        else:
            finding.failures.append(f"callers still felt it after {self.limit_s:g} s")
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


def _is_out(replica: ReplicaStatus) -> bool:
    is_excluded = bool(replica.exclusions.keys() - {canary_idling.SOURCE})
    return is_excluded or replica.state != "ready" or replica.breaker == "open"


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
