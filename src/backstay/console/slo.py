"""The admin port's slo."""

from fastapi import APIRouter

from backstay.console.control import Control


class SloFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
