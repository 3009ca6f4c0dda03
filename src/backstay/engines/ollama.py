"""Ollama. It reports models and their context, but no load, and has no route that tokenizes."""

from collections.abc import Mapping

from msgspec import Raw

from backstay.engines.dialect import Fetch
from backstay.engines.listing import MAX_MODELS, catalogue, is_name
from backstay.engines.replies import dig, get_if_offered, get_object, items, parse, require, size
from backstay.records.engine import Description, Load, ServedModel


async def describe(fetch: Fetch) -> Description:
    pulled = items((await get_object(fetch, "/api/tags")).get("models"))
    loaded = items(dig(parse(await get_if_offered(fetch, "/api/ps")), "models"))
    # Ollama chooses a context when it loads a model. Until then, the trained one is its bound.
    contexts = {
        name: size(dig(entry, "details", "context_length"))
        for entry in pulled[:MAX_MODELS]
        if is_name(name := dig(entry, "name"))
    }
    for entry in loaded[:MAX_MODELS]:
        if is_name(name := dig(entry, "name")) and name in contexts:
            contexts[name] = size(entry.get("context_length")) or contexts[name]
    return Description(
        catalogue(
            ServedModel(name, context_tokens, aliases=(name.removesuffix(":latest"),))
            for name, context_tokens in contexts.items()
        )
    )


async def poll(fetch: Fetch) -> Load:
    require("/api/version", await fetch("/api/version", None))
    return Load()


async def count_chat(fetch: Fetch, model: str, fields: Mapping[str, Raw]) -> int | None:
    return None


async def count_text(fetch: Fetch, model: str, text: Raw) -> int | None:
    return None
