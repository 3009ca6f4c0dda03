"""The admin port's charts."""

from fastapi import APIRouter

from backstay.console.control import Control


class ChartsFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
