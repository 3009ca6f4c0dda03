"""vLLM, with prompt token details and run-time LoRA switched on."""

from backstay.sim.bodies import DetokenizeBody, parse
from backstay.sim.connection import Reply, Request, json_reply
from backstay.sim.dialects.dialect import (
    Adapter,
    Dialect,
    load_adapter,
    metrics_reply,
    model_cards,
    nested_error,
    tokenize_prompt_or_chat,
    unload_adapter,
)
from backstay.sim.engine import Engine
from backstay.sim.kv import BLOCK_TOKENS
from backstay.sim.refusal import Refusal
from backstay.sim.tokenizer import token_text

_VERSION = "0.35.0+sim"


def _find_model(engine: Engine, name: str) -> tuple[str, str]:
    if name != engine.settings.model and name not in engine.adapters:
        raise Refusal(404, f"The model `{name}` does not exist.", param="model")
    return name, name if name in engine.adapters else ""


def _check_length(prompt_tokens: int, max_tokens: int | None, context_tokens: int) -> None:
    if prompt_tokens >= context_tokens:
        raise Refusal(
            400,
            f"This model's maximum context length is {context_tokens} tokens. However, your "
            f"prompt contains {prompt_tokens} input tokens, which leaves no room for output.",
            param="input_tokens",
        )


def _metrics(engine: Engine, _: Request) -> Reply:
    stats, kv = engine.stats(), engine.scheduler.kv
    labels = {"engine": 0, "model_name": engine.settings.model}
    values = {
        "num_requests_running": stats.running,
        "num_requests_waiting": stats.waiting,
        "kv_cache_usage_perc": kv.used_blocks / kv.blocks,
        "prefix_cache_queries_total": stats.prompt_tokens,
        "prefix_cache_hits_total": stats.prefix_hit_tokens,
        "num_preemptions_total": stats.preemptions,
        "prompt_tokens_total": stats.prompt_tokens,
        "generation_tokens_total": stats.generated_tokens,
        "iteration_tokens_total_count": engine.steps,
    }
    cache = {
        "engine": 0,
        "block_size": BLOCK_TOKENS,
        "cache_dtype": "auto",
        "enable_prefix_caching": True,
        "num_gpu_blocks": kv.blocks,
        "kv_cache_size_tokens": kv.blocks * BLOCK_TOKENS,
        "kv_cache_max_concurrency": kv.blocks * BLOCK_TOKENS / engine.settings.context_tokens,
    }
    return metrics_reply(
        [
            ("process_start_time_seconds", {}, engine.started_at),
            *((f"vllm:{name}", labels, value) for name, value in values.items()),
            ("vllm:cache_config_info", cache, 1),
        ]
    )


def _load(engine: Engine, request: Request) -> Reply:
    adapter = parse(request.body, Adapter)
    load_adapter(engine, adapter)
    return _success(adapter, "added")


def _unload(engine: Engine, request: Request) -> Reply:
    adapter = parse(request.body, Adapter)
    unload_adapter(engine, adapter)
    return _success(adapter, "removed")


def _success(adapter: Adapter, verb: str) -> Reply:
    text = f"Success: LoRA adapter '{adapter.lora_name}' {verb} successfully."
    return Reply(200, text.encode(errors="replace"), "text/plain")


def _detokenize(engine: Engine, request: Request) -> Reply:
    ids = parse(request.body, DetokenizeBody).tokens
    return json_reply({"prompt": "".join(map(token_text, ids))})


def _tokenize(engine: Engine, request: Request) -> Reply:
    return json_reply(tokenize_prompt_or_chat(engine, request) | {"token_strs": None})


DIALECT = Dialect(
    name="vllm",
    version=_VERSION,
    server_name="uvicorn",
    reasoning_key="reasoning",
    routes={
        "GET /health": lambda *_: Reply(),
        "GET /ping": lambda *_: Reply(),
        "GET /version": lambda *_: json_reply({"version": _VERSION}),
        "GET /metrics": _metrics,
        "GET /v1/models": lambda e, _: json_reply({"object": "list", "data": model_cards(e)}),
        "POST /tokenize": _tokenize,
        "POST /detokenize": _detokenize,
        "POST /v1/load_lora_adapter": _load,
        "POST /v1/unload_lora_adapter": _unload,
    },
    guards=lambda path: path.startswith("/v1"),
    find_model=_find_model,
    check_length=_check_length,
    error=nested_error,
    stream_error=nested_error,
    loading=None,
    unauthorized=json_reply({"error": "Unauthorized"}, 401),
    not_found=json_reply({"detail": "Not Found"}, 404),
    queue_full="The engine is currently busy and cannot accept new requests.",
    sends_head_early=True,
)
