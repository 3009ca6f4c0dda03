"""What a dialect is, and the pieces that more than one is made from."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from backstay.sim.bodies import ChatBody, parse
from backstay.sim.connection import Reply, Request
from backstay.sim.engine import Engine
from backstay.sim.refusal import Refusal
from backstay.sim.settings import MAX_ADAPTERS
from backstay.sim.template import render
from backstay.sim.tokenizer import split, token_ids

Route = Callable[[Engine, Request], Reply]
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "Service Unavailable"}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    version: str
    server_name: str
    reasoning_key: str
    # Keyed by "METHOD /path".
    routes: Mapping[str, Route]
    guards: Callable[[str], bool]
    # From the name asked for, to the name that the reply gives and the adapter, if any.
    find_model: Callable[[Engine, str], tuple[str, str]]
    # Given the prompt's tokens, max_tokens and the context's; raises Refusal.
    check_length: Callable[[int, int | None, int], None]
    error: Callable[[Refusal], object]
    stream_error: Callable[[Refusal], object]
    # None for an engine that does not listen until it has loaded.
    loading: Callable[[Request], Reply] | None
    unauthorized: Reply
    not_found: Reply
    queue_full: str
    # A stream learns of a full queue from an error event, after a 200.
    refuses_late: bool = False
    # A stream's headers go out before its first token.
    sends_head_early: bool = False
    # At shutdown, answers end with the finish reason "abort".
    aborts: bool = True


class Adapter(Struct):
    lora_name: str
    lora_path: str = ""


class _TokenizeBody(Struct):
    model: str | None = None
    prompt: str | None = None


def nested_error(refusal: Refusal) -> dict[str, Any]:
    status = refusal.status
    kind = _ERROR_TYPES.get(status, "InternalServerError" if status >= 500 else "BadRequestError")
    error = {"message": refusal.message, "type": kind, "param": refusal.param, "code": status}
    return {"error": error}


def tokenize_prompt_or_chat(engine: Engine, request: Request) -> dict[str, object]:
    engine.tokenize_calls += 1
    text = parse(request.body, _TokenizeBody).prompt
    if text is None:
        text = render(parse(request.body, ChatBody), engine.settings.engine).text
    ids = token_ids(split(text))
    return {"count": len(ids), "max_model_len": engine.settings.context_tokens, "tokens": ids}


def load_adapter(engine: Engine, adapter: Adapter) -> None:
    name = adapter.lora_name
    if not name or not adapter.lora_path:
        raise Refusal(400, "Both 'lora_name' and 'lora_path' must be provided.")
    if name in engine.adapters or name == engine.settings.model:
        raise Refusal(400, f"The lora adapter '{name}' has already been loaded.")
    if len(engine.adapters) >= MAX_ADAPTERS:
        raise Refusal(400, f"At most {MAX_ADAPTERS} adapters can be loaded.")
    engine.adapters[name] = adapter.lora_path


def unload_adapter(engine: Engine, adapter: Adapter) -> None:
    if engine.adapters.pop(adapter.lora_name, None) is None:
        raise Refusal(404, f"The lora adapter '{adapter.lora_name}' cannot be found.")


def model_cards(engine: Engine) -> list[dict[str, object]]:
    settings = engine.settings
    card = {"object": "model", "created": int(engine.started_at), "owned_by": settings.engine}
    base = {"root": settings.model, "parent": None, "max_model_len": settings.context_tokens}
    return [{"id": settings.model, **card, **base}] + [
        {"id": name, **card, "root": path, "parent": settings.model, "max_model_len": None}
        for name, path in engine.adapters.items()
    ]


def metrics_reply(samples: Iterable[tuple[str, Mapping[str, object], float]]) -> Reply:
    """Prometheus text, from each sample's name, labels and value."""
    lines = []
    for name, labels, value in samples:
        is_counter = name.endswith("_total")
        pairs = ",".join(f'{key}="{_escape(str(text))}"' for key, text in sorted(labels.items()))
        lines += [
            f"# HELP {name} Simulated.",
            f"# TYPE {name} {'counter' if is_counter else 'gauge'}",
            f"{name}{{{pairs}}} {float(value)}" if pairs else f"{name} {value}",
        ]
    return Reply(200, "\n".join([*lines, ""]).encode(), "text/plain; version=0.0.4")


def _escape(label: str) -> str:
    return label.replace("\\", "\\\\").replace('"', '\\"')
