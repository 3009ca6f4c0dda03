import json
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from backstay.sim.settings import ENGINES
from tests.sim.calls import ASK, CHAT, TOOLS, events_of, running, until

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "engines"
LONG = [{"role": "user", "content": "word " * 200}]
LOAD = {
    "vllm": ("vllm:num_requests_running", "vllm:num_requests_waiting"),
    "sglang": ("sglang:num_running_reqs", "sglang:num_queue_reqs"),
    "llamacpp": ("llamacpp:requests_processing", "llamacpp:requests_deferred"),
}
every_engine = pytest.mark.parametrize("engine", ENGINES)


def samples_of(text):
    return {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}


async def cached_tokens(sim, **fields):
    usage = (await sim.chat(messages=LONG, **fields))["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@every_engine
async def test_each_engine_names_itself_and_is_healthy(engine):
    async with running(engine=engine, model='a "b"') as sim:
        (card,) = (await sim.openai.models.list()).data
        assert (card.id, card.owned_by) == ('a "b"', engine)
        assert (await sim.http.get("/health")).status_code == 200
        assert samples_of((await sim.http.get("/metrics")).text)
        own = {"vllm": "/version", "sglang": "/server_info", "llamacpp": "/props"}
        for owner, path in own.items():
            assert (await sim.http.get(path)).status_code == (200 if owner == engine else 404)


@every_engine
async def test_metrics_show_who_runs_and_who_waits(engine):
    async with running(engine=engine, slots=2, token_gap_s=60) as sim:
        callers = [await sim.send_raw() for _ in range(3)]
        await until(lambda: sim.stats().requests == 3)
        samples = samples_of((await sim.http.get("/metrics")).text)
        assert [samples[name].value for name in LOAD[engine]] == [2, 1]
        if engine == "llamacpp":
            assert [s["is_processing"] for s in (await sim.http.get("/slots")).json()] == [True] * 2
        for _, writer in callers:
            writer.close()


@every_engine
async def test_tokenize_agrees_with_usage_for_tools_pictures_and_chinese(engine):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 9000}}
    parts = [{"type": "text", "text": "海风 and 123"}, picture]
    body = {"messages": [{"role": "user", "content": parts}], "tools": TOOLS}
    async with running(engine=engine) as sim:
        used = (await sim.chat(**body))["usage"]["prompt_tokens"]
        if engine == "llamacpp":
            assert (await sim.http.post("/tokenize", json=body)).json() == {"tokens": []}
            body = {"content": (await sim.http.post("/apply-template", json=body)).json()["prompt"]}
        assert len((await sim.http.post("/tokenize", json=body)).json()["tokens"]) == used
        assert sim.stats().tokenize_calls == (2 if engine == "llamacpp" else 1)
    assert 350 < used < 450


@every_engine
async def test_a_repeated_prompt_hits_the_cache_unless_salted(engine):
    async with running(engine=engine) as sim:
        assert [await cached_tokens(sim), await cached_tokens(sim)] == [0, 208]
        assert sim.stats().prefix_hit_tokens == 208
        salted = await cached_tokens(sim, cache_salt="mine")
        uncached = await cached_tokens(sim, cache_prompt=False)
    assert (salted, uncached) == ((208, 0) if engine == "llamacpp" else (0, 208))


async def test_a_prompt_past_the_context_gets_each_engines_own_error():
    errors = {}
    for engine in ENGINES:
        async with running(engine=engine, context_tokens=100) as sim:
            reply = await sim.post(messages=LONG, stream=True)
            assert reply.status_code == 400
            errors[engine] = reply.json()
    assert "maximum context length is 100 tokens" in errors["vllm"]["error"]["message"]
    assert (errors["sglang"]["object"], errors["sglang"]["code"]) == ("error", 400)
    assert errors["llamacpp"]["error"]["type"] == "exceed_context_size_error"


@every_engine
async def test_max_tokens_past_the_context_is_clamped_except_by_sglang(engine):
    async with running(engine=engine, context_tokens=100) as sim:
        reply = await sim.post(max_tokens=500, ignore_eos=True)
    if engine == "sglang":
        assert reply.status_code == 400
    else:
        assert reply.json()["usage"]["total_tokens"] == 100


@every_engine
async def test_a_full_queue_is_a_503_which_sglang_puts_inside_a_stream(engine):
    async with running(engine=engine, slots=1, max_waiting=0, token_gap_s=60) as sim:
        _, writer = await sim.send_raw()
        await until(lambda: sim.stats().running == 1)
        plain, stream = await sim.post(), await sim.post(stream=True)
        writer.close()
    assert (plain.status_code, stream.status_code) == (503, 200 if engine == "sglang" else 503)
    if engine == "sglang":
        assert events_of(stream)[0]["error"]["code"] == 503


@every_engine
async def test_the_key_guards_inference_and_not_health(engine):
    async with running(engine=engine, api_key="secret") as sim:
        assert (await sim.post()).status_code == 401
        tokenize = await sim.http.post("/tokenize", json={"prompt": "hi"})
        assert tokenize.status_code == (200 if engine == "vllm" else 401)
        assert (await sim.http.get("/ready" if engine == "sglang" else "/health")).is_success
        sim.http.headers["authorization"] = "Bearer secret"
        assert (await sim.post()).status_code == 200


@pytest.mark.parametrize(
    ("engine", "root", "name"), [("vllm", "/v1", "a"), ("sglang", "", "sim:a")]
)
async def test_an_adapter_comes_and_goes_and_answers_in_its_own_words(engine, root, name):
    adapter = {"lora_name": "a", "lora_path": "adapters/a"}
    async with running(engine=engine) as sim:
        assert (await sim.post(model=name)).is_client_error
        assert (await sim.http.post(f"{root}/load_lora_adapter", json=adapter)).is_success
        assert (await sim.http.post(f"{root}/load_lora_adapter", json=adapter)).status_code == 400
        assert [card.id for card in (await sim.openai.models.list()).data] == ["sim", "a"]
        assert await sim.text(model=name) != await sim.text()
        assert (await sim.http.post(f"{root}/unload_lora_adapter", json=adapter)).is_success
        assert (await sim.post(model=name)).is_client_error


def invented(ours, real, path=""):
    """The paths of our fields that the real reply lacks or gives another type."""
    if ours is None or real is None:
        return []
    if isinstance(ours, dict) and isinstance(real, dict):
        missing = [f"{path}.{key}" for key in ours if key not in real and ours[key] is not None]
        return missing + [p for k in ours for p in invented(ours[k], real.get(k), f"{path}.{k}")]
    if isinstance(ours, list) and isinstance(real, list):
        return invented(ours[0], real[0], path) if ours and real else []
    return [] if type(ours) is type(real) else [path]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the recorded engine replies are not here")
@pytest.mark.parametrize(
    ("sample", "path", "body"),
    [
        ("vllm_nonstream", CHAT, {"messages": ASK}),
        ("vllm_ctx_too_long", CHAT, {"messages": LONG}),
        ("vllm_models", "/v1/models", None),
        ("vllm_tokenize", "/tokenize", {"messages": ASK}),
        ("llama_nonstream", CHAT, {"messages": ASK}),
        ("llama_ctx_too_long_streamFalse", CHAT, {"messages": LONG}),
        ("llama_v1_models", "/v1/models", None),
        ("llama_props", "/props", None),
        ("llama_slots", "/slots", None),
        ("llama_tokenize", "/tokenize", {"content": "Hello", "with_pieces": True}),
    ],
)
async def test_replies_hold_no_field_that_the_real_engine_lacks(sample, path, body):
    real = json.loads((SAMPLES / f"{sample}.txt").read_text().partition("\n\n")[2])
    engine = "vllm" if sample.startswith("vllm") else "llamacpp"
    async with running(engine=engine, context_tokens=200) as sim:
        ours = (await sim.http.request("POST" if body else "GET", path, json=body)).json()
    assert invented(ours, real) == []


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the recorded engine replies are not here")
@pytest.mark.parametrize(("engine", "sample"), [("vllm", "vllm"), ("llamacpp", "llama")])
async def test_metrics_have_the_real_engines_names_and_labels(engine, sample):
    text = (SAMPLES / f"{sample}_metrics.txt").read_text()
    real = samples_of(text[text.index("# HELP") :])
    async with running(engine=engine) as sim:
        ours = samples_of((await sim.http.get("/metrics")).text)
    assert len(ours) > 4
    for name, sample in ours.items():
        assert sample.labels.keys() <= real[name].labels.keys()
