"""Serves `/api/tiers`: what the running fleet survives. It works only when it is asked."""

import asyncio
import math
import time
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection

from backstay.backends.database import Unusable
from backstay.config.slo import parse_target
from backstay.console.control import Control
from backstay.console.replies import ErrorReply, documented, json_reply
from backstay.planning import cautions, measured, tiers
from backstay.planning.layout import layout_of
from backstay.records.problem import Problem
from backstay.records.status import GatewayStatus

REPORT_S = 2.0  # how long each is reused
MEASURED_S = 60.0


class _Measured(NamedTuple):
    at_s: float
    throughputs: dict[str, measured.Throughput]
    loads: dict[str, float]


_NOTHING = _Measured(-math.inf, {}, {})


class TiersFeature:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._config = control.config
        self._measured = _NOTHING
        self._report: tuple[float, tiers.TiersReport] | None = None
        self._working = asyncio.Lock()
        self.router = APIRouter()
        responses: dict[int | str, dict[str, Any]] = {
            200: documented(tiers.TiersReport, "Null is unknown."),
            "4XX": documented(ErrorReply, "The load or the target cannot be used."),
        }
        self.router.get("/api/tiers", responses=responses)(self.report)

    async def run(self) -> None:
        """It has no work in the background."""

    async def report(
        self,
        load: Annotated[list[str] | None, Query(max_length=1000)] = None,
        target: str | None = None,
        members: bool = False,
    ) -> Response:
        """Whether the replicas that serve now would carry the peak load after their worst loss."""
        try:
            share = None if target is None else parse_target(target)
        except ValueError as error:
            raise Problem(f"target: {error}") from None
        async with self._working:
            if self._config is not self._control.config:
                self._config, self._measured, self._report = self._control.config, _NOTHING, None
            if load or share or members:
                return json_reply(await self._work_out(load or [], share, members))
            if not self._report or time.monotonic() - self._report[0] >= REPORT_S:
                found = await self._work_out([], None, False)
                self._report = time.monotonic(), found
            return json_reply(self._report[1])

    async def _work_out(
        self, load: list[str], target: float | None, members: bool
    ) -> tiers.TiersReport:
        config, warnings = self._config, []
        if (gateway := await self._control.ask_gateway()) is None:
            warnings.append("the gateway does not answer, so every replica is assumed to serve")
        try:
            drilled_s = await self._control.read(lambda ledger: self._read(ledger, gateway))
        except Unusable as problem:
            drilled_s = None
            warnings.append(f"load and capacity cannot be measured: {problem}")
        layout = layout_of(config, gateway, self._measured.throughputs)
        loads = self._measured.loads | tiers.given_loads(load, layout)
        warnings += cautions.cautions(config, layout, drilled_s, time.time())
        found = tiers.report(config, layout, loads, warnings, target)
        for model in found.models if members else ():
            model.members = layout.models[model.name]
        return found

    def _read(self, ledger: Connection, gateway: GatewayStatus | None) -> float | None:
        """Measures again if that is due, and returns when a failover was last drilled."""
        # Until there is a load the tables are all but empty, and cheap to read again.
        if not self._measured.loads or time.monotonic() - self._measured.at_s >= MEASURED_S:
            now, replicas = time.time(), gateway.replicas if gateway else []
            parents = {m.name: m.parent for r in replicas for m in r.models if m.parent}
            is_stated = all(replica.tokens_per_second for replica in self._config.replicas)
            self._measured = _Measured(
                time.monotonic(),
                {} if is_stated else measured.throughputs(ledger, now),
                measured.peak_loads(ledger, now, parents),
            )
        return cautions.last_failover_drill_s(ledger)
