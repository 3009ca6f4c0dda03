"""The gateway as one thing to start, look at and stop."""

import asyncio
import os
import socket
import ssl
import time
from collections.abc import Callable
from time import monotonic

from backstay.config.changes import refuse_fixed
from backstay.config.schema import Config, ServerTls
from backstay.gateway import demand, endings, status
from backstay.gateway.bugs import log_bug
from backstay.gateway.caller import Callers
from backstay.gateway.canaries import Canaries
from backstay.gateway.drains import Drains
from backstay.gateway.injections import Injections
from backstay.gateway.outages import OutageWatch
from backstay.gateway.reload import Reloads
from backstay.gateway.routes import Routes
from backstay.gateway.traffic import Traffic
from backstay.gateway.versions import Versions
from backstay.records.advice import Advice
from backstay.records.problem import Problem
from backstay.records.request import RequestRecord
from backstay.records.status import GatewayStatus
from backstay.wire.refusal import Refusal

_BACKLOG = 4096
_SHED_RETRY_S = 5
_DRAIN_STEP_S = 0.02
_LAST_WORDS_S = 0.5  # for the errors that end a drain to leave


class Gateway:
    def __init__(
        self, config: Config, *, secret: bytes, record: Callable[[RequestRecord], None]
    ) -> None:
        limits = config.limits
        self._sweep_s = _sweep_s(config)
        self._config = config
        self._traffic = Traffic(config, secret, record, self._sweep_s)
        self._callers = Callers(Routes(config, self._traffic), limits, len(config.tenants))
        self._drains = Drains(self._traffic)
        self._versions = Versions(self._traffic.scheduler)
        self._outages = OutageWatch(self._traffic)
        self._injections = Injections(self._traffic)
        self._reloads = Reloads(self._traffic)
        self._tls = _server_context(config.tls) if config.tls else None
        self.canaries = Canaries(self._traffic)
        self._started_s = time.time()
        self._server: asyncio.Server | None = None
        self._sweeping: asyncio.Task[None] | None = None
        self._hurried = False

    async def start(self, sock: socket.socket) -> None:
        tls = self._config.tls
        self._traffic.fleet.start()
        self.canaries.start()
        self._server = await asyncio.get_running_loop().create_server(
            self._callers.accept,
            sock=sock,
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=self._config.limits.upload_timeout if tls else None,
        )
        self._traffic.sizer.start()
        self._traffic.hedges.start()
        self._sweeping = asyncio.create_task(self._sweep())

    def status(self) -> GatewayStatus:
        traffic = self._traffic
        tickets = (request.ticket for request in traffic.live)
        return GatewayStatus(
            pid=os.getpid(),
            started_s=self._started_s,
            ready=traffic.can_serve(monotonic()),
            draining=traffic.stopping,
            connections=len(self._callers.open),
            requests_in_flight=len(traffic.live),
            body_bytes=self._callers.budget.held_bytes,
            replicas=status.of_replicas(traffic.fleet.links.values(), self.canaries.status),
            lanes=[status.of_lane(lane) for lane in traffic.scheduler.lanes],
            tenants=[status.of_tenant(tenant) for tenant in traffic.identity.tenants.values()],
            warnings=[
                *traffic.sizer.warnings.values(),
                *traffic.warnings.values(),
                *self._drains.warnings(),
                *self._versions.warnings(),
                *self.canaries.warnings(),
                *self._injections.warnings(),
            ],
            quarantined=status.of_quarantine(traffic.quarantine, monotonic()),
            advice_number=self._drains.advice.number,
            domains=self._outages.domains(),
            outages=self._outages.outages(),
            splits=self._versions.splits(),
            models=demand.of_models(traffic.scheduler, tickets, self._config.limits, monotonic()),
            drill=self._injections.running,
        )

    def advise(self, advice: Advice) -> None:
        if advice.injection is not None:
            self._injections.take(advice.injection)
        elif advice.number > self._drains.advice.number:
            self._versions.roll_back(advice.rollbacks)
            self._drains.advise(advice)

    def pardon(self, fingerprint: str) -> None:
        self._traffic.quarantine.entries.pop(fingerprint, None)

    async def reconfigure(self, config: Config) -> None:
        """One at a time. Raises a Problem, and then nothing has changed."""
        refuse_fixed(self._config, config)
        prepared = await self._reloads.prepare(config)
        if config.tls and self._tls:
            _server_context(config.tls)  # a failure would leave the live one half loaded
            self._tls.load_cert_chain(config.tls.cert, config.tls.key)
        self._injections.end()  # the new config may not allow it
        self._config, self._sweep_s = config, _sweep_s(config)
        self._traffic.horizon_s = max(self._traffic.horizon_s, 2 * self._sweep_s)
        self._reloads.commit(prepared)
        self._callers.reconfigure(Routes(config, self._traffic), config.limits, len(config.tenants))
        self._drains.apply()

    def hurry(self) -> None:
        """Cut short the wait in `stop`."""
        self._hurried = True

    async def stop(self, grace_s: float) -> None:
        """Take no new connection, let open requests finish, and end the rest with an error."""
        traffic, callers = self._traffic, self._callers
        traffic.stopping = callers.draining = True
        self._injections.end()
        if self._server is not None:
            self._server.close()
        await self._drain(monotonic() + grace_s, lambda: self._hurried)
        for request in list(traffic.live):
            request.refuse(endings.stopping())
        await self._drain(monotonic() + _LAST_WORDS_S, lambda: False)
        for caller in list(callers.open):
            caller.abort()
        if self._sweeping is not None:
            self._sweeping.cancel()
        traffic.stalls.stop()
        traffic.ejections.stop()
        traffic.hedges.stop()
        await self.canaries.stop()
        await traffic.sizer.stop()
        await traffic.fleet.stop()

    async def _drain(self, until_s: float, hurried: Callable[[], bool]) -> None:
        while self._callers.open and (now := monotonic()) < until_s and not hurried():
            for caller in list(self._callers.open):
                caller.drain(now)
            await asyncio.sleep(_DRAIN_STEP_S)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._sweep_s)
            now = monotonic()
            try:
                for caller in list(self._callers.open):
                    caller.sweep(now)
                self._traffic.sweep(now)
                self._outages.sweep(now)
                self._drains.move_requests()
                self._shed(now)
                self._reloads.sweep(now)
            except Exception as error:  # deadlines must outlive a bug
                log_bug(error)

    def _shed(self, now: float) -> None:
        message = "Replicas are out, and higher priorities have the rest. Try again shortly."
        scheduler = self._traffic.scheduler
        for ticket in scheduler.shed(now):
            # Each refusal dispatches, which may have started a later one.
            if ticket.owner is not None and ticket.replica is None:
                scheduler.lanes[ticket.lane].shed += 1
                ticket.owner.refuse(Refusal("overloaded", message, retry_after_s=_SHED_RETRY_S))


def _sweep_s(config: Config) -> float:
    limits = config.limits
    waits_s = (limits.upload_timeout, limits.idle_timeout, limits.slow_reader_timeout)
    return max(0.01, min(1.0, min(waits_s) / 4, config.failover.stall_timeout / 8))


def _server_context(tls: ServerTls) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(tls.cert, tls.key)
    except OSError as error:
        raise Problem(
            f"cannot load tls.cert and tls.key ({error.strerror}): restore them"
        ) from None
    context.set_alpn_protocols(["http/1.1"])
    return context
