"""llama.cpp's server, with metrics, slots, Jinja templates, embeddings and ranking on."""

from itertools import zip_longest

from msgspec import Struct

from backstay.sim.bodies import ChatBody, DetokenizeBody, parse
from backstay.sim.connection import Reply, Request, json_reply
from backstay.sim.dialects.dialect import Dialect, metrics_reply
from backstay.sim.engine import Engine
from backstay.sim.refusal import Refusal
from backstay.sim.template import JINJA, render
from backstay.sim.tokenizer import TURN_END, TURN_START, split, token_id, token_ids, token_text

_VERSION = "b9222-sim"
_NO_SLOT = "no slot available"
_PUBLIC = ("/health", "/v1/health", "/models", "/v1/models")
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "invalid_request_error",
    503: "unavailable_error",
}


class _TokenizeBody(Struct):
    content: str = ""
    with_pieces: bool = False


def _error(refusal: Refusal) -> dict[str, object]:
    kind = _ERROR_TYPES.get(refusal.status, "server_error")
    error = {"code": refusal.status, "message": refusal.message, "type": kind}
    return {"error": error | refusal.details}


def _error_reply(status: int, message: str) -> Reply:
    return json_reply(_error(Refusal(status, message)), status)


def _check_length(prompt_tokens: int, max_tokens: int | None, context_tokens: int) -> None:
    if prompt_tokens >= context_tokens:
        raise Refusal(
            400,
            f"request ({prompt_tokens} tokens) exceeds the available context size "
            f"({context_tokens} tokens), try increasing it",
            type="exceed_context_size_error",
            n_prompt_tokens=prompt_tokens,
            n_ctx=context_tokens,
        )


def _health(engine: Engine, _: Request) -> Reply:
    return json_reply({"status": "ok"})


def _models(engine: Engine, _: Request) -> Reply:
    model, context_tokens = engine.settings.model, engine.settings.context_tokens
    card = {
        "id": model,
        "aliases": [model],
        "object": "model",
        "created": int(engine.started_at),
        "owned_by": "llamacpp",
        "meta": {"n_ctx": context_tokens, "n_ctx_train": context_tokens},
    }
    listing = {"name": model, "model": model, "type": "model", "capabilities": ["completion"]}
    return json_reply({"models": [listing], "object": "list", "data": [card]})


def _props(engine: Engine, _: Request) -> Reply:
    settings = engine.settings
    return json_reply(
        {
            "default_generation_settings": {
                "params": {"n_predict": -1},
                "n_ctx": settings.context_tokens,
            },
            "total_slots": settings.slots,
            "model_alias": settings.model,
            "model_path": f"{settings.model}.gguf",
            "modalities": {"vision": True, "audio": False},
            "endpoint_slots": True,
            "endpoint_metrics": True,
            "chat_template": JINJA,
            "bos_token": TURN_START,
            "eos_token": TURN_END,
            "build_info": _VERSION,
            "is_sleeping": False,
        }
    )


def _slots(engine: Engine, request: Request) -> Reply:
    settings, running = engine.settings, engine.scheduler.running
    if "fail_on_no_slot" in request.query and len(running) == settings.slots:
        raise Refusal(503, _NO_SLOT)
    slots = []
    for index, sequence in zip_longest(range(settings.slots), running):
        slot: dict[str, object] = {
            "id": index,
            "n_ctx": settings.context_tokens,
            "speculative": False,
            "is_processing": sequence is not None,
        }
        if sequence is not None:
            decoded = len(sequence.tokens) - sequence.prompt_tokens
            slot["next_token"] = [{"has_next_token": True, "n_decoded": decoded}]
        slots.append(slot)
    return json_reply(slots)


def _metrics(engine: Engine, _: Request) -> Reply:
    stats = engine.stats()
    values = {
        "prompt_tokens_total": stats.prompt_tokens - stats.prefix_hit_tokens,
        "tokens_predicted_total": stats.generated_tokens,
        "n_decode_total": engine.steps,
        "requests_processing": stats.running,
        "requests_deferred": stats.waiting,
    }
    return metrics_reply((f"llamacpp:{name}", {}, value) for name, value in values.items())


def _tokenize(engine: Engine, request: Request) -> Reply:
    engine.tokenize_calls += 1
    body = parse(request.body, _TokenizeBody)
    tokens = split(body.content)
    if body.with_pieces:
        return json_reply({"tokens": [{"id": token_id(t), "piece": t} for t in tokens]})
    return json_reply({"tokens": token_ids(tokens)})


def _detokenize(engine: Engine, request: Request) -> Reply:
    ids = parse(request.body, DetokenizeBody).tokens
    return json_reply({"content": "".join(map(token_text, ids))})


def _apply_template(engine: Engine, request: Request) -> Reply:
    return json_reply({"prompt": render(parse(request.body, ChatBody), "llamacpp").text})


def _adapters(engine: Engine, _: Request) -> Reply:
    paths = engine.adapters.values()
    return json_reply([{"id": i, "path": path, "scale": 0.0} for i, path in enumerate(paths)])


DIALECT = Dialect(
    name="llamacpp",
    version=_VERSION,
    server_name="llama.cpp",
    reasoning_key="reasoning_content",
    routes={
        "GET /health": _health,
        "GET /v1/health": _health,
        "GET /models": _models,
        "GET /v1/models": _models,
        "GET /props": _props,
        "GET /slots": _slots,
        "GET /metrics": _metrics,
        "GET /lora-adapters": _adapters,
        "POST /tokenize": _tokenize,
        "POST /detokenize": _detokenize,
        "POST /apply-template": _apply_template,
    },
    guards=lambda path: path not in _PUBLIC,
    find_model=lambda engine, _: (engine.settings.model, ""),
    check_length=_check_length,
    error=_error,
    stream_error=_error,
    loading=lambda _: _error_reply(503, "Loading model"),
    unauthorized=_error_reply(401, "Invalid API Key"),
    not_found=_error_reply(404, "File Not Found"),
    queue_full=_NO_SLOT,
    aborts=False,
)
