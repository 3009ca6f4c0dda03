"""SGLang, with metrics, cache reports and LoRA switched on."""

from collections.abc import Callable
from functools import partial

from backstay.sim.bodies import parse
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

_VERSION = "1.0.1+sim"
# The real check generates a token, and looks for it once a second.
_HEALTH = Reply(delay_s=1)


def _flat_error(refusal: Refusal) -> dict[str, object]:
    return {"object": "error", **nested_error(refusal)["error"]}


def _find_model(engine: Engine, name: str) -> tuple[str, str]:
    """Any name is served by the base model, unless it names an adapter."""
    if name in engine.adapters:
        return name, name
    adapter = "" if name == engine.settings.model else name.partition(":")[2]
    if adapter and adapter not in engine.adapters:
        raise Refusal(400, f"Got LoRA adapter that has never been loaded: {adapter}")
    return name, adapter


def _check_length(prompt_tokens: int, max_tokens: int | None, context_tokens: int) -> None:
    limit = f"This model's maximum context length is {context_tokens} tokens on this server."
    if prompt_tokens >= context_tokens:
        raise Refusal(400, f"The input ({prompt_tokens} tokens) is too long. {limit}")
    if max_tokens and prompt_tokens + max_tokens > context_tokens:
        raise Refusal(
            400,
            f"Requested token count exceeds the model's maximum context length. {limit} "
            f"You requested a total of {prompt_tokens + max_tokens} tokens.",
        )


def _loading(request: Request) -> Reply:
    if request.path.startswith(("/health", "/ready")):
        return Reply(503)
    return json_reply(_flat_error(Refusal(503, "The server is starting.")), 503)


def _metrics(engine: Engine, _: Request) -> Reply:
    stats, kv = engine.stats(), engine.scheduler.kv
    labels = {"engine_type": "unified", "model_name": engine.settings.model, "tp_rank": 0}
    values = {
        "num_running_reqs": stats.running,
        "num_queue_reqs": stats.waiting,
        "num_used_tokens": stats.kv_tokens_used,
        "token_usage": kv.used_blocks / kv.blocks,
        "max_total_num_tokens": kv.blocks * BLOCK_TOKENS,
        "cache_hit_rate": stats.prefix_hit_tokens / max(stats.prompt_tokens, 1),
        "num_retracted_requests_total": stats.preemptions,
        "prompt_tokens_total": stats.prompt_tokens,
        "cached_tokens_total": stats.prefix_hit_tokens,
        "generation_tokens_total": stats.generated_tokens,
    }
    return metrics_reply((f"sglang:{name}", labels, value) for name, value in values.items())


def _model_info(engine: Engine, _: Request) -> Reply:
    names = dict.fromkeys(("model_path", "served_model_name"), engine.settings.model)
    return json_reply({**names, "is_generation": True, "weight_version": "default"})


def _server_info(engine: Engine, _: Request) -> Reply:
    settings = engine.settings
    return json_reply(
        {
            "model_path": settings.model,
            "served_model_name": settings.model,
            "context_length": settings.context_tokens,
            "dtype": "auto",
            "quantization": None,
            "max_running_requests": settings.slots,
            "max_queued_requests": settings.max_waiting,
            "chunked_prefill_size": settings.prefill_chunk_tokens,
            "page_size": BLOCK_TOKENS,
            "dp_size": 1,
            "enable_metrics": True,
            "enable_cache_report": True,
            "status": "ready",
            "max_total_num_tokens": engine.scheduler.kv.blocks * BLOCK_TOKENS,
            "max_req_input_len": settings.context_tokens - 1,
            "internal_states": [{"effective_max_running_requests_per_dp": settings.slots}],
            "version": _VERSION,
        }
    )


def _change_adapters(
    change: Callable[[Engine, Adapter], None], engine: Engine, request: Request
) -> Reply:
    adapter, error = parse(request.body, Adapter), ""
    try:
        change(engine, adapter)
    except Refusal as refusal:
        error = refusal.message
    result = {"success": not error, "error_message": error, "loaded_adapters": engine.adapters}
    return json_reply(result, 400 if error else 200)


def _tokenize(engine: Engine, request: Request) -> Reply:
    return json_reply(tokenize_prompt_or_chat(engine, request))


DIALECT = Dialect(
    name="sglang",
    version=_VERSION,
    server_name="uvicorn",
    reasoning_key="reasoning_content",
    routes={
        "GET /health": lambda *_: _HEALTH,
        "GET /health_generate": lambda *_: _HEALTH,
        "GET /ready": lambda *_: Reply(),
        "GET /metrics": _metrics,
        "GET /model_info": _model_info,
        "GET /get_model_info": _model_info,
        "GET /server_info": _server_info,
        "GET /get_server_info": _server_info,
        "GET /v1/models": lambda e, _: json_reply({"object": "list", "data": model_cards(e)}),
        "POST /tokenize": _tokenize,
        "POST /v1/tokenize": _tokenize,
        "POST /load_lora_adapter": partial(_change_adapters, load_adapter),
        "POST /unload_lora_adapter": partial(_change_adapters, unload_adapter),
    },
    guards=lambda path: not path.startswith(("/health", "/ready", "/metrics")),
    find_model=_find_model,
    check_length=_check_length,
    error=_flat_error,
    stream_error=lambda refusal: {"error": _flat_error(refusal)},
    loading=_loading,
    unauthorized=json_reply({"error": "Unauthorized"}, 401),
    not_found=json_reply({"detail": "Not Found"}, 404),
    queue_full="The request queue is full.",
    refuses_late=True,
)
