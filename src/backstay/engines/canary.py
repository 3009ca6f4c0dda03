"""What each engine says of its identity, how it is asked the canary, and how its answer is read."""

import hashlib
import secrets
from collections.abc import Container
from typing import Any, NamedTuple

import msgspec

from backstay.engines.dialect import Fetch, NotReady
from backstay.engines.gauges import series, values
from backstay.engines.listing import get_cards, is_name
from backstay.engines.replies import dig, items, parse, require
from backstay.records.canary import Identity, Step

# Any model is sure of what follows, so near-ties are rare.
PROMPT = "One, two, three,"
TOKENS = 6
_RIVALS = 5


class Subject(NamedTuple):
    identity: Identity
    run: str = ""  # changes at a restart, where the engine shows one


class Unfit(Exception):
    """It gets no canary now. The message says why."""


async def identify(engine: str, fetch: Fetch, served: Container[str]) -> Subject:
    """The first of the `served` models that is in memory. Raises Unfit, NotReady or OSError."""
    if engine not in _IDENTIFIERS:
        raise Unfit("a canary might load a model on this engine, or be answered from its cache")
    for card in await get_cards(fetch):
        names = [card["id"], *filter(is_name, items(card.get("aliases")))]
        is_base = card.get("parent") in (None, card["id"])
        is_loaded = dig(card, "status", "value") in (None, "loaded")  # a llama.cpp router's
        if is_base and is_loaded and any(name in served for name in names):
            return await _IDENTIFIERS[engine](fetch, card)
    raise Unfit("none of its base models is loaded")


def request(identity: Identity, *, logprobs: bool = True) -> tuple[str, bytes]:
    """The path and body. A plain completion needs no chat template and starts no reasoning."""
    body = {
        "model": identity.model,
        "prompt": PROMPT,
        "max_tokens": TOKENS,
        "temperature": 0,
        "ignore_eos": True,
    }
    if logprobs:
        body["logprobs"] = _RIVALS
    if identity.engine == "llamacpp":
        return "/v1/completions?autoload=false", msgspec.json.encode(body | {"cache_prompt": False})
    return "/v1/completions", msgspec.json.encode(body | {"cache_salt": secrets.token_hex(16)})


def read(body: bytes) -> tuple[Step, ...]:
    """Empty unless it is a normally finished answer with logprobs."""
    choice = next(iter(items(dig(parse(body), "choices"))), None)
    if dig(choice, "finish_reason") not in ("length", "stop"):
        return ()
    logprobs = dig(choice, "logprobs")
    if content := items(dig(logprobs, "content"))[:TOKENS]:
        return tuple(
            _step(*_pair(entry), list(map(_pair, items(dig(entry, "top_logprobs"))[:_RIVALS])))
            for entry in content
        )
    keys = ("tokens", "token_logprobs", "top_logprobs")
    return tuple(
        _step(token, logprob, list(top.items()) if isinstance(top, dict) else [])
        for token, logprob, top in zip(
            *(items(dig(logprobs, key))[:TOKENS] for key in keys), strict=False
        )
    )


def read_repetition(body: bytes) -> tuple[Step, ...]:
    """For an answer without logprobs: empty unless its text is one token over and over."""
    choice = next(iter(items(dig(parse(body), "choices"))), None)
    text = dig(choice, "text")
    if dig(choice, "finish_reason") != "length" or not isinstance(text, str):
        return ()
    token = text[: len(text) // TOKENS]  # empty where it is a special one, such as padding
    return (Step(_text(token), None),) * TOKENS if token * TOKENS == text else ()


def _pair(entry: Any) -> tuple[Any, Any]:
    return dig(entry, "token"), dig(entry, "logprob")


def _step(token: Any, logprob: Any, top: list[tuple[Any, Any]]) -> Step:
    rivals = {_text(name): n for name, value in top[:_RIVALS] if (n := _number(value)) is not None}
    return Step(_text(token), _number(logprob), rivals)


def _number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and -1e30 < value < 1 else None


def _text(*parts: Any) -> str:
    said = " ".join(str(part) for part in parts if part is not None)
    return said[:512].encode(errors="replace").decode()


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12] if value else ""


async def _offered(fetch: Fetch, path: str) -> bytes:
    """Empty for a route that is absent. A passing error must not look like a new identity."""
    reply = await fetch(path, None)
    if reply.status >= 500 or reply.status == 429:
        require(path, reply)
    return reply.body if reply.status == 200 else b""


async def _vllm(fetch: Fetch, card: dict[str, Any]) -> Subject:
    metrics = await _offered(fetch, "/metrics")
    caches = series(metrics, b"vllm:cache_config_info")[:1]
    identity = Identity(
        "vllm",
        card["id"],
        weights=_text(card.get("root")),
        precision=_text(*(c.label(b"cache_dtype").decode(errors="replace") for c in caches)),
        engine_version=_text(dig(parse(await _offered(fetch, "/version")), "version")),
    )
    return Subject(identity, _text(*values(metrics, b"process_start_time_seconds")))


async def _sglang(fetch: Fetch, card: dict[str, Any]) -> Subject:
    model = parse(await _offered(fetch, "/model_info") or await _offered(fetch, "/get_model_info"))
    if dig(model, "is_generation") is False:
        raise Unfit("its model does not generate text")
    server = parse(
        await _offered(fetch, "/server_info") or await _offered(fetch, "/get_server_info")
    )
    identity = Identity(
        "sglang",
        card["id"],
        weights=_text(dig(model, "model_path"), dig(model, "weight_version")),
        precision=_text(*(dig(server, key) for key in ("dtype", "quantization", "kv_cache_dtype"))),
        engine_version=_text(dig(server, "version")),
        chat_template=_digest(dig(server, "chat_template")),
    )
    return Subject(identity)


async def _llamacpp(fetch: Fetch, card: dict[str, Any]) -> Subject:
    props = parse(await _offered(fetch, "/props"))
    if props is None:
        raise NotReady("/props is not offered, so it may be asleep")
    if dig(props, "is_sleeping"):
        raise Unfit("it is asleep")
    size_bytes = dig(card, "meta", "size")
    identity = Identity(
        "llamacpp",
        card["id"],
        weights=_text(dig(card, "meta", "n_params")),
        precision=_text(size_bytes, "bytes") if size_bytes else "",
        engine_version=_text(dig(props, "build_info")),
        chat_template=_digest(dig(props, "chat_template")),
    )
    # The marker is drawn at random when the server starts.
    return Subject(identity, _digest(dig(props, "media_marker")))


_IDENTIFIERS = {"vllm": _vllm, "sglang": _sglang, "llamacpp": _llamacpp}
