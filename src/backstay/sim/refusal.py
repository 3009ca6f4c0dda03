"""An error that the simulated engine answers with, before a dialect gives it a shape."""


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, **details: object
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.details = details
