"""The admin port's feedback."""

from fastapi import APIRouter

from backstay.console.control import Control


class FeedbackFeature:
    def __init__(self, control: Control) -> None:
        self.router = APIRouter()

    async def run(self) -> None:
        pass
