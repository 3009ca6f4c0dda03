"""Looks requests up on the admin port, and sends each one's log line and trace."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from fastapi import APIRouter, Response
from prometheus_client.core import CounterMetricFamily, Metric

from backstay.console import request_lines
from backstay.console.control import Control
from backstay.console.guard import Refusal
from backstay.console.outlet import Outlet
from backstay.console.replies import ErrorReply, documented, json_reply, outcome_reply
from backstay.ledger import story
from backstay.ledger.heaviest import Heaviest, heaviest
from backstay.records.problem import Problem
from backstay.records.request import RequestRecord

if TYPE_CHECKING:
    from backstay.console.traces import Tracer

POLL_S = 1.0
FLUSH_S = 2.0
_NO_EXTRA = "telemetry.traces needs OpenTelemetry: pip install 'backstay[otlp]', and restart serve"


class TelemetryFeature:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._lines = Outlet("lines", control.state, self._write_lines)
        self._traces = Outlet("traces", control.state, self._send_traces)
        self._tracer: Tracer | None = None
        self.router = _routes(control)
        control.collectors.append(self._metrics)

    async def run(self) -> None:
        now = time.time()
        gateway = await self._control.ask_gateway()  # which may have served before this began
        since_s = min(now, gateway.started_s) if gateway else now
        outlets = self._lines, self._traces
        try:
            await asyncio.gather(*(self._keep(outlet, since_s) for outlet in outlets))
        finally:
            for outlet in outlets:
                outlet.stop()
            until_s = time.monotonic() + FLUSH_S
            for outlet in outlets:
                outlet.wait(until_s - time.monotonic())

    async def _keep(self, outlet: Outlet, since_s: float) -> None:
        """Run the outlet while the config asks for it."""
        has_place, lack = True, None
        while True:
            config = self._control.config.telemetry
            is_on = config.log_requests if outlet is self._lines else config.traces is not None
            if is_on and outlet is self._traces and lack is None:
                lack = await asyncio.to_thread(_lack)
            if not is_on:
                since_s = time.time()
                outlet.stop()
                if has_place and not outlet.is_running:
                    await asyncio.to_thread(outlet.forget)
                    has_place = False
            elif not (lack or outlet.is_running):
                outlet.start(since_s)
                has_place = True
            self._control.warn(outlet.name, (lack or outlet.fault) if is_on else "")
            await asyncio.sleep(POLL_S)

    def _write_lines(self, records: list[RequestRecord], counts: Counter[str]) -> None:
        config = self._control.config.telemetry
        if config.log_requests:
            request_lines.write(records, counts, as_json=config.log_format == "json")

    def _send_traces(self, records: list[RequestRecord], counts: Counter[str]) -> None:
        from backstay.console.traces import Tracer

        if (config := self._control.config.telemetry.traces) is None:
            return
        if self._tracer is not None and self._tracer.config != config:
            self._tracer.close()
            self._tracer = None
        try:
            self._tracer = self._tracer or Tracer(config)
        except (ValueError, OSError, RuntimeError) as error:
            counts["dropped"] += len(records)
            cause = type(error).__name__  # its message may quote a header
            raise Problem(f"traces cannot be sent ({cause}); check the OTEL_ variables") from None
        self._tracer.send(records, counts, time.time())

    async def _metrics(self) -> Iterable[Metric]:
        about = "Requests whose log line or trace was sent or dropped."
        family = CounterMetricFamily("backstay_exported", about, labels=["output", "result"])
        for outlet in (self._lines, self._traces):
            if outlet.is_running:
                for result in ("sent", "dropped"):
                    family.add_metric([outlet.name, result], outlet.counts[result])
        return [family]


def _lack() -> str:
    try:
        import_module("backstay.console.traces")
    except ImportError:
        return _NO_EXTRA
    return ""


def _routes(control: Control) -> APIRouter:
    router = APIRouter(responses={"4XX": documented(ErrorReply, "Refused, or not found.")})

    @router.get("/api/requests/{request_id}", responses={200: documented(story.Story, "Found.")})
    async def request(request_id: str) -> Response:
        """One request's story, attempt by attempt."""
        await control.catch_up()
        found = await control.read(lambda connection: story.find(connection, request_id))
        return outcome_reply(Refusal(404, "not_found", found) if isinstance(found, str) else found)

    @router.get("/api/top", responses={200: documented(Heaviest, "The heaviest first.")})
    async def top(
        by: str = "tokens",
        window: str = "24h",
        until: str | None = None,
        limit: int = 20,
        tenant: str | None = None,
        model: str | None = None,
        lane: str | None = None,
        outcome: str | None = None,
        user: str | None = None,
        session: str | None = None,
    ) -> Response:
        """The heaviest requests, by `tokens`, `input`, `output`, `time`, `queue` or
        `first-token`."""
        filters = {"tenant": tenant, "model": model, "lane": lane, "outcome": outcome}
        filters |= {"user": user, "session": session}
        await control.catch_up()
        now = time.time()
        found = await control.read(
            lambda connection: heaviest(
                connection,
                by=by,
                window=window,
                until=until,
                limit=limit,
                filters=filters,
                now=now,
                secret=control.secret,
            )
        )
        return json_reply(found)

    return router
