"""`GET /api/slo`, and the copy of the objectives that commands read from the ledger."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection

from backstay.config.schema import Config
from backstay.console.control import Control
from backstay.console.replies import ErrorReply, documented, json_reply
from backstay.ledger import slo_settings
from backstay.ledger.objectives import objectives_of
from backstay.ledger.questions import Question
from backstay.ledger.reports import Reporter, SloReport
from backstay.records.problem import Problem

POLL_S = 0.5
RENEW_S = 60.0  # the ledger may have been moved away and begun anew


class SloFeature:
    def __init__(self, control: Control) -> None:
        self._control = control
        self.router = APIRouter()
        self.router.get(
            "/api/slo",
            responses={
                200: documented(list[SloReport], "One report for each objective."),
                400: documented(ErrorReply, "A parameter cannot be used."),
                503: documented(ErrorReply, "The ledger cannot be read."),
            },
        )(self.slo)

    async def slo(
        self,
        name: str | None = None,
        tenant: str | None = None,
        window: str | None = None,
        month: str | None = None,
        since: Annotated[str | None, Query(alias="from")] = None,
        until: str | None = None,
        time_zone: str | None = None,
    ) -> Response:
        """Each objective's SLI, budget and burn. Parameters are those of `backstay slo report`."""
        control = self._control
        question = Question(
            name=name,
            tenant=tenant,
            window=window,
            month=month,
            since=since,
            until=until,
            time_zone=time_zone,
        )
        chosen = question.objectives(objectives_of(control.config))

        def read(connection: Connection) -> list[SloReport]:
            reporter = Reporter(connection, control.config.state, time.time())
            return [reporter.report(o, question.window_of(o, reporter.now)) for o in chosen]

        await control.catch_up()
        return json_reply(await control.read(read))

    async def run(self) -> None:
        stored, renew_s, openings = None, 0.0, 0
        while True:
            config = self._control.config
            is_new, openings = openings != self._control.openings, self._control.openings
            if config is not stored or is_new or time.monotonic() >= renew_s:
                stored = config if await self._store(config) else None
                renew_s = time.monotonic() + RENEW_S
            await asyncio.sleep(POLL_S)

    async def _store(self, config: Config) -> bool:
        own = slo_settings.of_config(config)
        try:
            await self._control.write(lambda connection: slo_settings.store(connection, own))
        except Problem:
            warning = "the ledger lacks the current objectives; give `backstay slo` --config"
            self._control.warn("slo", warning)
            return False
        self._control.warn("slo", "")
        return True
