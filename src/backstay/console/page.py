"""The admin port's page."""

from fastapi import APIRouter

from backstay.console.control import Control


class PageFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
