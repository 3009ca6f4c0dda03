"""Any other OpenAI-compatible server. It lists its models, and says nothing else."""

from collections.abc import Mapping

from msgspec import Raw

from backstay.engines.dialect import Fetch
from backstay.engines.listing import catalogue, from_card, get_cards
from backstay.engines.replies import require
from backstay.records.engine import Description, Load


async def describe(fetch: Fetch) -> Description:
    return Description(catalogue(map(from_card, await get_cards(fetch))))


async def poll(fetch: Fetch) -> Load:
    reply = await fetch("/v1/models", None)
    if reply.status != 429:  # busy, not down
        require("/v1/models", reply)
    return Load()


async def count_chat(fetch: Fetch, model: str, fields: Mapping[str, Raw]) -> int | None:
    return None


async def count_text(fetch: Fetch, model: str, text: Raw) -> int | None:
    return None
