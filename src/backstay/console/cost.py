"""Serves `/api/cost`, and notes in the ledger what no record holds: prices and canaries."""

import asyncio
import logging
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection

from backstay.config.costs import Costs
from backstay.config.schema import Config
from backstay.console.control import Control
from backstay.console.replies import ErrorReply, documented, json_reply
from backstay.ledger import settings
from backstay.ledger.cost import fleet, work
from backstay.ledger.cost.export import By, export
from backstay.ledger.cost.report import SETTING, Question, report
from backstay.ledger.cost.window import Asked
from backstay.records.cost import CostReport
from backstay.records.problem import Problem

POLL_S = 1.0  # for a new config
SAMPLE_S = 15.0

_log = logging.getLogger("backstay.control")


class CostFeature:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._seen = control.config, time.time()  # and since when
        self._stored: Config | None = None
        self._sampling = asyncio.Lock()  # an older sample after a newer would look like a restart
        self.router = APIRouter()
        responses: dict[int | str, dict[str, Any]] = {
            200: documented(CostReport, "Money is a decimal in a string, and null is unknown."),
            "4XX": documented(ErrorReply, "The question cannot be answered."),
            503: documented(ErrorReply, "The ledger cannot be read."),
        }
        self.router.get("/api/cost", responses=responses)(self.cost)

    async def cost(
        self,
        *,
        start: Annotated[str | None, Query(alias="from")] = None,
        until: str | None = None,
        month: str | None = None,
        window: str | None = None,
        time_zone: str | None = None,
        tenant: str | None = None,
        session: str | None = None,
        top: int = 10,
        format: Literal["json", "csv"] = "json",
        by: By = "detail",
    ) -> Response:
        """What serving cost and what tenants are charged, by default over the last 30 days."""
        control = self._control
        question = Question(Asked(start, until, month, window, time_zone), tenant, session, top)
        await control.catch_up()
        await self.sample()
        found = await control.read(
            lambda ledger: report(ledger, question, time.time(), control.config, control.secret)
        )
        if format == "json":
            return json_reply(found)
        headers = {
            "cache-control": "no-store",
            "content-disposition": f'attachment; filename="cost-{by}.csv"',
        }
        return Response(export(found, by), headers=headers, media_type="text/csv")

    async def run(self) -> None:
        due_s = 0.0
        while True:
            if self._control.config is not self._stored or time.monotonic() >= due_s:
                await self.sample()
                due_s = time.monotonic() + SAMPLE_S
            await asyncio.sleep(POLL_S)

    async def sample(self) -> None:
        """Never raises. What it could not store, the next call stores."""
        try:
            async with self._sampling:
                await self._sample()
        except Problem as problem:
            self._control.warn("cost", f"prices and canaries are not being recorded: {problem}")
        except Exception:
            _log.exception("prices and canaries could not be recorded")
            self._stored = self._control.config  # so that a bug is not logged every second
        else:
            self._control.warn("cost", "")

    async def _sample(self) -> None:
        if self._control.config is not self._seen[0]:
            self._seen = self._control.config, time.time()
        config, since_s = self._seen
        gateway = await self._control.ask_gateway()
        now = time.time()

        def store(connection: Connection) -> None:
            settings.store(connection, SETTING, Costs, config.costs)
            fleet.note(connection, config, gateway, now if config is self._stored else since_s)
            if gateway:
                work.add_canaries(connection, gateway, now)

        await self._control.write(store)
        self._stored = config
