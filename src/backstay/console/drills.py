"""`GET /api/drills`."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from backstay.console.control import Control
from backstay.console.replies import ErrorReply, documented, json_reply
from backstay.ledger import drills
from backstay.records.drill import DrillResult


class DrillsFeature:
    def __init__(self, control: Control) -> None:
        self._control = control
        self.router = APIRouter()
        self.router.get(
            "/api/drills",
            responses={
                200: documented(list[DrillResult], "Newest first."),
                400: documented(ErrorReply, "A parameter cannot be used."),
                503: documented(ErrorReply, "The ledger cannot be read."),
            },
        )(self.drills)

    async def drills(self, limit: Annotated[int, Query(ge=1, le=1000)] = 20) -> Response:
        """The results that `backstay drill` recorded in this state folder."""
        return json_reply(await self._control.read(lambda ledger: drills.recent(ledger, limit)))

    async def run(self) -> None:
        """`backstay drill` writes the ledger itself, so nothing runs in the background."""
