"""SGLang. Its `/health` generates a token, so it is never asked."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from backstay.engines import openai
from backstay.engines.counting import count_tokens, pick
from backstay.engines.dialect import Fetch
from backstay.engines.gauges import mean_share, series, total
from backstay.engines.listing import catalogue, from_card, get_cards
from backstay.engines.replies import dig, get_if_offered, items, parse, reading, require, size
from backstay.records.engine import Description, Load, ServedModel

# Without `add_generation_prompt`: a chat ignores it, and /tokenize would obey it.
_CHAT_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "continue_final_message",
    "chat_template_kwargs",
    "reasoning",
    "reasoning_effort",
    "thinking",
)


async def describe(fetch: Fetch) -> Description:
    models = catalogue(_as_requested(from_card(card)) for card in await get_cards(fetch))
    if ranks := await _ranks(fetch):
        slots = total(_column(ranks, "max_running_requests"))
        kv_tokens = total(_column(ranks, "max_total_num_tokens"))
        return Description(models, size(slots), size(kv_tokens))
    text = await get_if_offered(fetch, "/metrics")
    return Description(models, kv_tokens=size(total(_gauge(text, b"sglang:max_total_num_tokens"))))


async def poll(fetch: Fetch) -> Load:
    ready = await fetch("/ready", None)
    if ready.status == 404:  # older versions
        await openai.poll(fetch)
    else:
        require("/ready", ready)
    try:
        return await _load(fetch)
    except TimeoutError:
        return Load()  # it has just said that it is ready, so it is busy and not down


async def count_chat(fetch: Fetch, model: str, fields: Mapping[str, Raw]) -> int | None:
    return await count_tokens(fetch, "/tokenize", {"model": model, **pick(fields, _CHAT_FIELDS)})


async def count_text(fetch: Fetch, model: str, text: Raw) -> int | None:
    return await count_tokens(fetch, "/tokenize", {"model": model, "prompt": text})


def _as_requested(model: ServedModel) -> ServedModel:
    """SGLang lists an adapter by its bare name, but answers that name with the base model."""
    return replace(model, name=f"{model.parent}:{model.name}") if model.parent else model


async def _load(fetch: Fetch) -> Load:
    if ranks := await _ranks(fetch):
        return Load(
            total(_column(ranks, "num_running_reqs")),
            total(_column(ranks, "num_waiting_reqs")),
            mean_share(_column(ranks, "token_usage")),
        )
    text = await get_if_offered(fetch, "/metrics")
    return Load(
        total(_gauge(text, b"sglang:num_running_reqs")),
        total(_gauge(text, b"sglang:num_queue_reqs")),
        mean_share(_gauge(text, b"sglang:token_usage")),
    )


async def _ranks(fetch: Fetch) -> list[Any]:
    """One snapshot for each data-parallel rank. It needs no flag, but older versions lack it."""
    return items(dig(parse(await get_if_offered(fetch, "/v1/loads?include=core")), "loads"))


def _column(ranks: list[Any], key: str) -> list[float | None]:
    return [reading(dig(rank, key)) for rank in ranks]


def _gauge(text: bytes, name: bytes) -> list[float | None]:
    """One reading for each data-parallel rank, whose tensor and pipeline ranks repeat it."""
    ranks: dict[bytes, list[float]] = {}
    for one in series(text, name):
        if not one.label(b"priority"):  # the total, and not one priority's share of it
            repeats = ranks.setdefault(one.label(b"dp_rank"), [])
            if one.value is not None:
                repeats.append(one.value)
    return [max(repeats, default=None) for repeats in ranks.values()]
