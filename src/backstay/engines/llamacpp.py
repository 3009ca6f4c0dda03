"""llama.cpp's server, with one model or as a router of several.

`/props` and `/v1/models` answer at once, even in sleep. `/metrics` and `/slots` wake a sleeping
server and wait for the batch under way, so readiness never rests on them.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct

from backstay.engines import openai
from backstay.engines.counting import count_tokens, pick, post
from backstay.engines.dialect import Fetch
from backstay.engines.gauges import mean_share, total, values
from backstay.engines.listing import catalogue, get_cards
from backstay.engines.replies import dig, get_if_offered, items, parse, require_object, size
from backstay.records.engine import Description, Load, ServedModel

_DEFAULT_SLOTS = 4
_MEDIA_MARKER = b"<__media_"
_CHAT_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "json_schema",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template_kwargs",
    "reasoning_effort",
    "reasoning_format",
)


class _Rendered(Struct):
    prompt: Raw


async def describe(fetch: Fetch) -> Description:
    props = await _props(fetch)
    cards = await get_cards(fetch)
    if _is_router(props):
        if dig(props, "models_autoload") is False:
            cards = [c for c in cards if dig(c, "status", "value") in ("loaded", "sleeping")]
        return Description(catalogue(_model(card, None) for card in cards))
    slots = size(dig(props, "total_slots"))
    context_tokens = size(dig(props, "default_generation_settings", "n_ctx"))
    models = catalogue(_model(card, context_tokens) for card in cards)
    return Description(models, slots, _kv_tokens(slots, context_tokens))


async def poll(fetch: Fetch) -> Load:
    props = await _props(fetch)
    if props is None:
        return await openai.poll(fetch)
    if _is_router(props):
        return Load()
    if props.get("is_sleeping"):
        return Load(running=0, waiting=0)  # the next request wakes it
    try:
        return await _load(fetch, props)
    except TimeoutError:
        return Load()  # a long prefill: busy, not down


async def count_chat(fetch: Fetch, model: str, fields: Mapping[str, Raw]) -> int | None:
    body = {"model": model, **pick(fields, _CHAT_FIELDS)}
    rendered = await post(fetch, "/apply-template?autoload=false", body, _Rendered)
    if rendered is None:
        return None
    prompt = bytes(rendered.prompt)
    # A picture or sound is rendered as a marker, which says nothing of its tokens.
    if not prompt.startswith(b'"') or _MEDIA_MARKER in prompt:
        return None
    return await count_text(fetch, model, rendered.prompt)


async def count_text(fetch: Fetch, model: str, text: Raw) -> int | None:
    # A router would otherwise load the model, and perhaps evict another, only to count.
    body = {"model": model, "content": text, "add_special": True}
    return await count_tokens(fetch, "/tokenize?autoload=false", body)


async def _props(fetch: Fetch) -> dict[str, Any] | None:
    """None behind a proxy that passes only /v1."""
    reply = await fetch("/props", None)
    return None if reply.status == 404 else require_object("/props", reply)


def _is_router(props: dict[str, Any] | None) -> bool:
    return bool(dig(props, "role") == "router")


def _model(card: dict[str, Any], context_tokens: int | None) -> ServedModel:
    return ServedModel(
        card["id"],
        context_tokens or size(dig(card, "meta", "n_ctx")),
        aliases=tuple(items(card.get("aliases"))),
    )


def _kv_tokens(slots: int | None, context_tokens: int | None) -> int | None:
    """With `--parallel`, each slot has its own context. Without it, four slots share one.

    No route says which. Four slots are taken to share, because too low a figure only makes
    requests wait, and too high a figure fails all that are running.
    """
    if slots is None or context_tokens is None:
        return None
    return context_tokens if slots == _DEFAULT_SLOTS else slots * context_tokens


async def _load(fetch: Fetch, props: dict[str, Any]) -> Load:
    if props.get("endpoint_metrics") is not False:
        text = await get_if_offered(fetch, "/metrics")
        if running := values(text, b"llamacpp:requests_processing"):
            decodes = total(values(text, b"llamacpp:n_decode_total"))
            return Load(
                total(running),
                total(values(text, b"llamacpp:requests_deferred")),
                mean_share(values(text, b"llamacpp:kv_cache_usage_ratio")),  # older builds only
                steps=decodes,
                batches=decodes,
            )
    if props.get("endpoint_slots") is False:
        return Load()
    slots = items(parse(await get_if_offered(fetch, "/slots")))
    busy = [dig(slot, "is_processing") for slot in slots]
    return Load(running=total(flag if isinstance(flag, bool) else None for flag in busy))
