"""What the gateway asks of every engine. Each dialect is a module with these functions."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol

from msgspec import Raw

from backstay.records.engine import Description, Load


class Reply(NamedTuple):
    status: int
    body: bytes


# GET a path, or POST a JSON body to it. Raises OSError, of which TimeoutError is one.
Fetch = Callable[[str, bytes | None], Awaitable[Reply]]


class NotReady(Exception):
    """The engine answered, but cannot serve. The message says why, and the mend if any."""

    def __init__(self, reason: str, *, loading: bool = False) -> None:
        super().__init__(reason)
        self.loading = loading


class Dialect(Protocol):
    async def describe(self, fetch: Fetch) -> Description:
        """Its models and capacity. Raises NotReady."""

    async def poll(self, fetch: Fetch) -> Load:
        """Its readiness and load, cheaply. Raises NotReady."""

    async def count_chat(self, fetch: Fetch, model: str, fields: Mapping[str, Raw]) -> int | None:
        """The prompt tokens of a chat request's top-level fields, or None if it cannot say."""

    async def count_text(self, fetch: Fetch, model: str, text: Raw) -> int | None:
        """The tokens of one JSON string taken as a whole prompt, or None if it cannot say."""
