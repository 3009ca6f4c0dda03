"""The admin port's drills."""

from fastapi import APIRouter

from backstay.console.control import Control


class DrillsFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
