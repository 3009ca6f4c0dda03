"""The admin port's alerts."""

from fastapi import APIRouter

from backstay.console.control import Control


class AlertsFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
