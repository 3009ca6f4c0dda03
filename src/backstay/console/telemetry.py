"""The admin port's telemetry."""

from fastapi import APIRouter

from backstay.console.control import Control


class TelemetryFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
