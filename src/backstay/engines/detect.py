"""Tell which engine is behind a URL."""

from typing import TYPE_CHECKING

from backstay.engines import llamacpp, ollama, openai, sglang, vllm
from backstay.engines.dialect import Dialect, Fetch
from backstay.engines.listing import catalogue, from_card, get_cards
from backstay.engines.replies import dig, get_if_offered, parse

if TYPE_CHECKING:
    from backstay.config.schema import EngineName

DIALECTS: "dict[EngineName, Dialect]" = {
    "vllm": vllm,
    "sglang": sglang,
    "llamacpp": llamacpp,
    "ollama": ollama,
    "openai": openai,
}

# These three sign each entry of /v1/models with their name.
_OWNERS: "tuple[EngineName, ...]" = ("vllm", "sglang", "llamacpp")


async def detect(fetch: Fetch) -> "EngineName":
    """Raises NotReady until the engine can serve, because until then it may look like any other."""
    cards = await get_cards(fetch)
    catalogue(map(from_card, cards))  # an empty list is signed by nobody
    for name in _OWNERS:
        if all(card.get("owned_by") == name for card in cards):
            # SGLang lists its models while it warms up, and llama.cpp to a caller with no key.
            await DIALECTS[name].poll(fetch)
            return name
    return "ollama" if await _is_ollama(fetch) else "openai"


async def _is_ollama(fetch: Fetch) -> bool:
    # Other servers have an /api/version too.
    if not isinstance(dig(parse(await get_if_offered(fetch, "/api/version")), "version"), str):
        return False
    return isinstance(dig(parse(await get_if_offered(fetch, "/api/tags")), "models"), list)
