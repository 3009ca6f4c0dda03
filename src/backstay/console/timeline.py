"""The admin port's timeline."""

import time

from fastapi import APIRouter, Response

from backstay.console.control import Control
from backstay.console.replies import ErrorReply, documented, json_reply
from backstay.ledger.timeline import timeline
from backstay.records.event import Event


class TimelineFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter(responses={"4XX": documented(ErrorReply, "Refused.")})

        @self.router.get("/api/timeline", responses={200: documented(list[Event], "Newest first.")})
        async def events(window: str = "1h", limit: int = 200) -> Response:
            """What has happened to replicas, requests, the config and alerts."""
            await control.catch_up()
            now = time.time()
            return json_reply(
                await control.read(lambda ledger: timeline(ledger, window, limit, now))
            )

    async def run(self) -> None:
        """Events reach the ledger with the journal's records, so it has no work of its own."""
