"""The admin port's tiers."""

from fastapi import APIRouter

from backstay.console.control import Control


class TiersFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
