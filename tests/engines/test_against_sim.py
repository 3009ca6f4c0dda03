"""The dialects and the simulator are written apart, and must agree."""

import asyncio
import json

import pytest

from backstay.engines.detect import DIALECTS, detect
from backstay.engines.dialect import NotReady
from backstay.records.engine import ServedModel
from backstay.sim.server import SimServer
from backstay.sim.settings import ENGINES, SimSettings
from tests.engines.fetching import billed, over_http, raw, raw_fields

every_engine = pytest.mark.parametrize("engine", ENGINES)


def sim(engine, **settings):
    size = {"slots": 2, "context_tokens": 1024, "kv_tokens": 2048}
    return SimServer(SimSettings(engine=engine, **size, **settings))


@every_engine
async def test_it_is_detected_and_described(engine):
    async with sim(engine) as server, over_http(server.url) as fetch:
        assert await detect(fetch) == engine
        described = await DIALECTS[engine].describe(fetch)
        assert (described.models, described.kv_tokens) == ((ServedModel("sim", 1024),), 2048)
        assert server.stats().generated_tokens == 0


@every_engine
async def test_a_third_request_for_two_slots_shows_as_waiting(engine):
    body = json.dumps({"model": "sim", "prompt": "Hi"}).encode()
    async with sim(engine, token_gap_s=60) as server, over_http(server.url) as fetch:
        calls = [asyncio.create_task(fetch("/v1/completions", body)) for _ in range(3)]
        async with asyncio.timeout(30):
            while (server.stats().running, server.stats().waiting) != (2, 1):
                await asyncio.sleep(0.01)
        load = await DIALECTS[engine].poll(fetch)
        await server.kill()
        await asyncio.gather(*calls, return_exceptions=True)
    assert (load.running, load.waiting) == (2, 1)
    assert load.kv_use is None if engine == "llamacpp" else 0 < load.kv_use < 1


@every_engine
async def test_its_counts_equal_its_usage(engine):
    text = "Hello, 世界 🚀"
    chat = {
        "messages": [{"role": "user", "content": text}],
        "tools": [{"type": "function", "function": {"name": "get_time", "parameters": {}}}],
    }
    async with sim(engine, token_gap_s=0) as server, over_http(server.url) as fetch:
        usage = await billed(fetch, "/v1/chat/completions", model="sim", **chat)
        assert await DIALECTS[engine].count_chat(fetch, "sim", raw_fields(**chat)) == usage
        usage = await billed(fetch, "/v1/completions", model="sim", prompt=text)
        assert await DIALECTS[engine].count_text(fetch, "sim", raw(text)) == usage


@every_engine
async def test_it_is_detected_only_with_its_key(engine):
    async with sim(engine, api_key="right") as server:
        async with over_http(server.url, "wrong") as fetch:
            with pytest.raises(NotReady, match="api_key"):
                await detect(fetch)
        async with over_http(server.url, "right") as fetch:
            assert await detect(fetch) == engine


@pytest.mark.parametrize("engine", ["sglang", "llamacpp"])
async def test_it_is_neither_detected_nor_ready_while_it_loads(engine):
    async with sim(engine, load_s=3600) as server, over_http(server.url) as fetch:
        for ask in (detect, DIALECTS[engine].poll):
            with pytest.raises(NotReady) as caught:
                await ask(fetch)
            assert caught.value.loading


@pytest.mark.parametrize(
    ("engine", "prefix", "name"), [("vllm", "/v1", "sql"), ("sglang", "", "sim:sql")]
)
async def test_an_adapter_comes_and_goes(engine, prefix, name):
    adapter = json.dumps({"lora_name": "sql", "lora_path": "adapters/sql"}).encode()
    async with sim(engine) as server, over_http(server.url) as fetch:
        await fetch(f"{prefix}/load_lora_adapter", adapter)
        described = await DIALECTS[engine].describe(fetch)
        assert described.models[1:] == (ServedModel(name, 1024, parent="sim"),)
        await fetch(f"{prefix}/unload_lora_adapter", adapter)
        assert len((await DIALECTS[engine].describe(fetch)).models) == 1
