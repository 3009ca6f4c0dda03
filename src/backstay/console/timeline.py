"""The admin port's timeline."""

from fastapi import APIRouter

from backstay.console.control import Control


class TimelineFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
