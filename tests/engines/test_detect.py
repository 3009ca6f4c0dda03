"""Detection, and what every dialect owes the gateway whatever an engine sends."""

import json
import random
import subprocess
import sys
from contextlib import suppress
from typing import get_args

import msgspec
import pytest

from backstay.config.schema import EngineName
from backstay.engines.detect import DIALECTS, detect
from backstay.engines.dialect import NotReady, Reply
from backstay.engines.listing import MAX_MODELS, MAX_NAME_CHARS
from backstay.records.engine import Description, Load, ServedModel
from tests.engines.fetching import Canned, listing, raw, raw_fields

OLLAMA = {"/api/version": {"version": "0.12.0"}, "/api/tags": {"models": [{"name": "m"}]}}
every_question = pytest.mark.parametrize(
    "ask",
    [pytest.param(detect, id="detect")]
    + [
        pytest.param(getattr(dialect, question), id=f"{name}.{question}")
        for name, dialect in DIALECTS.items()
        for question in ("describe", "poll")
    ],
)


def always(reply):
    async def fetch(path, body):
        return reply

    return fetch


def test_every_engine_in_the_config_has_a_dialect():
    assert set(DIALECTS) == set(get_args(EngineName))


def test_the_dialects_import_nothing_heavy():
    heavy = "{'httpx', 'jinja2', 'tokenizers', 'pydantic', 'huggingface_hub'}"
    code = f"import sys, backstay.engines.detect; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("owner", "routes", "engine"),
    [
        ("vllm", {}, "vllm"),
        ("sglang", OLLAMA, "sglang"),
        ("llamacpp", OLLAMA, "llamacpp"),
        ("library", OLLAMA, "ollama"),
        ("acme", {"/api/version": {"version": "1"}}, "openai"),
        (None, {}, "openai"),
    ],
)
async def test_an_engine_is_known_even_behind_a_proxy_that_passes_little(owner, routes, engine):
    fetch = Canned({"/v1/models": listing({"id": "m"}, owner=owner), **routes})
    assert await detect(fetch) == engine
    assert (await DIALECTS[engine].describe(fetch)).models == (ServedModel("m"),)
    assert await DIALECTS[engine].poll(fetch) == Load()


async def test_a_server_that_mixes_engines_is_plain_openai():
    models = listing({"id": "a"}, {"id": "b", "owned_by": "acme"}, owner="vllm")
    assert await detect(Canned({"/v1/models": models})) == "openai"


@pytest.mark.parametrize("data", [[], None])
async def test_a_server_with_no_models_is_not_guessed_at(data):
    with pytest.raises(NotReady, match="lists no model"):
        await detect(Canned({"/v1/models": {"data": data}}))


@every_question
async def test_a_loading_engine_is_not_ready_and_says_so(ask):
    with pytest.raises(NotReady, match="Loading model") as caught:
        await ask(always(Reply(503, b'{"error":{"message":"Loading\\u001bmodel"}}')))
    assert caught.value.loading


@every_question
@pytest.mark.parametrize("status", [401, 403])
async def test_a_refused_key_names_the_setting_and_not_the_key(ask, status):
    with pytest.raises(NotReady, match="api_key") as caught:
        await ask(always(Reply(status, b'{"error":"bad key sk-secret"}')))
    assert "sk-secret" not in str(caught.value)
    assert not caught.value.loading


@every_question
async def test_a_wrong_url_names_the_setting(ask):
    with pytest.raises(NotReady, match="url"):
        await ask(Canned({}))


@every_question
@pytest.mark.parametrize("error", [ConnectionRefusedError, TimeoutError])
async def test_an_unreachable_engine_is_left_to_the_caller(ask, error):
    async def fetch(path, body):
        raise error

    with pytest.raises(error):
        await ask(fetch)


async def test_a_rate_limited_server_is_busy_and_not_down():
    assert await DIALECTS["openai"].poll(always(Reply(429, b""))) == Load()


async def test_models_are_bounded_in_number_and_name():
    odd = ["x" * (MAX_NAME_CHARS + 1), "a\r\nb", "\ud800", "", 7]
    cards = [{"id": name} for name in [*odd, *map(str, range(MAX_MODELS + 10))]]
    described = await DIALECTS["openai"].describe(Canned({"/v1/models": listing(*cards, owner="")}))
    assert [model.name for model in described.models] == [*map(str, range(MAX_MODELS - len(odd)))]


RANK = dict.fromkeys(("num_running_reqs", "token_usage", "max_total_num_tokens"), 1)
CARD = {"id": "m", "parent": "p", "aliases": ["a"], "max_model_len": 9, "meta": {"n_ctx": 9}}
WELL_FORMED = {
    "/v1/models": listing(CARD, owner="llamacpp"),
    "/v1/loads": {"loads": [RANK]},
    "/props": {"total_slots": 2, "default_generation_settings": {"n_ctx": 9}},
    "/slots": [{"is_processing": True}],
    "/api/tags": {"models": [{"name": "m", "details": {"context_length": 9}}]},
    "/api/ps": {"models": [{"name": "m", "context_length": 9}]},
    "/apply-template": {"prompt": "p"},
    "/tokenize": {"count": 1, "tokens": [1]},
}
ODD_VALUES = [None, True, -1, 10**400, 0.5, float("nan"), float("inf"), "", "\ud800", [], [{}], {}]
ODD_BODIES = [b"", b"<html>", b'{"prompt":"\xff"}', b"[" * 5000, b'{"tokens":' + b"[" * 5000]


def spoiled(value, rng):
    if rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: spoiled(inner, rng) for key, inner in value.items()}
    return [spoiled(inner, rng) for inner in value] if isinstance(value, list) else value


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
async def test_any_reply_gives_a_well_typed_answer_or_not_ready(dialect):
    rng = random.Random(1)

    async def fetch(path, body):
        value = spoiled(WELL_FORMED.get(path.partition("?")[0]), rng)
        body = rng.choice(ODD_BODIES) if rng.random() < 0.1 else json.dumps(value).encode()
        return Reply(rng.choice([200] * 9 + [500]), body)

    answered = 0
    for _ in range(500):
        for ask, shape in (
            (detect, EngineName),
            (dialect.describe, Description),
            (dialect.poll, Load),
        ):
            with suppress(NotReady):
                answer = await ask(fetch)
                assert msgspec.json.decode(msgspec.json.encode(answer), type=shape) == answer
                answered += 1
        assert await dialect.count_text(fetch, "m", raw("x")) in (None, 0, 1)
        assert await dialect.count_chat(fetch, "m", raw_fields(messages=[])) in (None, 0, 1)
    assert answered > 500
