"""The admin port's cost."""

from fastapi import APIRouter

from backstay.console.control import Control


class CostFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
