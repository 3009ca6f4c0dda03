"""vLLM. Its metrics have one series for each data-parallel engine, and none for other ranks."""

import re
from collections.abc import Mapping

import msgspec
from msgspec import Raw

from backstay.engines import openai
from backstay.engines.counting import count_tokens, pick
from backstay.engines.dialect import Fetch, NotReady
from backstay.engines.gauges import mean_share, number, series, total, values
from backstay.engines.listing import catalogue, from_card, get_cards
from backstay.engines.replies import get_if_offered, require, size
from backstay.records.engine import Description, Load

_CHAT_FIELDS = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "media_io_kwargs",
    "mm_processor_kwargs",
)
# A chat renames this key of a message, and /tokenize would drop its text. Quotes inside a JSON
# string are escaped, so the pattern cannot match a prompt's own words.
_OLD_REASONING_KEY = re.compile(rb'"reasoning_content"(?=\s*:\s*")')


async def describe(fetch: Fetch) -> Description:
    models = catalogue(map(from_card, await get_cards(fetch)))
    # Its server outlives a crashed engine by seconds, and only this route then says so.
    if (await fetch("/health", None)).status == 503:
        raise NotReady("its engine has died: see its log, and restart it")
    kv_tokens = _kv_tokens(await get_if_offered(fetch, "/metrics"))
    # vLLM will not start unless one whole context fits, so a smaller figure is no real limit:
    # an encoder has a token block and no KV memory.
    if kv_tokens and kv_tokens < (models[0].context_tokens or 0):
        kv_tokens = None
    return Description(models, kv_tokens=kv_tokens)


async def poll(fetch: Fetch) -> Load:
    text = await get_if_offered(fetch, "/metrics")
    for state in series(text, b"vllm:engine_sleep_state"):
        if state.value == 0 and state.label(b"sleep_state") == b"awake":
            raise NotReady("the engine is asleep: POST to its /wake_up")
    running = values(text, b"vllm:num_requests_running")
    if not running:
        return await _poll_without_metrics(fetch)
    kv_use = values(text, b"vllm:kv_cache_usage_perc") or values(text, b"vllm:gpu_cache_usage_perc")
    waiting = values(text, b"vllm:num_requests_waiting")
    steps = total(values(text, b"vllm:generation_tokens_total"))
    batches = total(values(text, b"vllm:iteration_tokens_total_count"))
    queries, hits = (
        total(values(text, b"vllm:" + name) or values(text, b"vllm:gpu_" + name))
        for name in (b"prefix_cache_queries_total", b"prefix_cache_hits_total")
    )
    return Load(total(running), total(waiting), mean_share(kv_use), steps, batches, queries, hits)


async def count_chat(fetch: Fetch, model: str, fields: Mapping[str, Raw]) -> int | None:
    try:
        variables = _template_variables(fields)
    except (ValueError, RecursionError):
        return None
    body: dict[str, object] = {"model": model, **pick(fields, _CHAT_FIELDS)}
    if "messages" in fields:
        body["messages"] = Raw(_OLD_REASONING_KEY.sub(b'"reasoning"', fields["messages"]))
    if variables:
        body["chat_template_kwargs"] = variables
    return await count_tokens(fetch, "/tokenize", body)


async def count_text(fetch: Fetch, model: str, text: Raw) -> int | None:
    return await count_tokens(fetch, "/tokenize", {"model": model, "prompt": text})


async def _poll_without_metrics(fetch: Fetch) -> Load:
    health = await fetch("/health", None)
    if health.status == 404:  # a proxy that passes only /v1
        return await openai.poll(fetch)
    require("/health", health)
    return Load()


def _kv_tokens(text: bytes) -> int | None:
    engines = series(text, b"vllm:cache_config_info")
    if not engines:
        return None
    if tokens := total(number(engine.label(b"kv_cache_size_tokens")) for engine in engines):
        return tokens
    # Older versions give only blocks, and every series repeats the sum over all engines.
    blocks, block_size = (number(engines[0].label(n)) for n in (b"num_gpu_blocks", b"block_size"))
    return size((blocks or 0) * (block_size or 0))


def _template_variables(fields: Mapping[str, Raw]) -> dict[str, Raw]:
    """A chat hands `documents` and `reasoning_effort` to the template, and /tokenize does not."""
    given = fields.get("chat_template_kwargs", b"null")
    variables: dict[str, Raw] = msgspec.json.decode(given, type=dict[str, Raw] | None) or {}
    for name, value in pick(fields, ("documents", "reasoning_effort")).items():
        if value != Raw(b"null"):
            variables[name] = value
            if name == "reasoning_effort":
                thinking = b"false" if value == Raw(b'"none"') else b"true"
                variables.setdefault("enable_thinking", Raw(thinking))
    return variables
