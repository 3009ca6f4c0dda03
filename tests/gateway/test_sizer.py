import base64
import json
import random

import psutil
import pytest

from tests.support.gateway import chat_body, code, until

COUNT = "/v1/tokens/count"
LIMIT = {"max_input_tokens": 1000}


def picture(size):
    url = "data:image/png;base64," + base64.b64encode(random.Random(0).randbytes(size)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize("unit", [" word", "字", "7"])
async def test_a_limit_falls_on_the_exact_token(lab, engine, unit):
    gateway = await lab.gateway(await lab.sim(engine=engine), limits=LIMIT)
    frame = (await gateway.post(COUNT, chat_body("a" + unit))).json()["input_tokens"] - 1
    reply = await gateway.chat("a" + unit * (1000 - frame))
    assert reply.json()["usage"]["prompt_tokens"] == 1000
    reply = await gateway.chat("a" + unit * (1001 - frame))
    assert code(reply) == (413, "input_too_long")
    assert "of 1001 tokens" in reply.text


async def test_a_prompt_far_from_any_limit_costs_the_engine_no_count(lab):
    sim = await lab.sim()
    gateway = await lab.gateway(sim, limits={"max_input_tokens": 8192})
    assert (await gateway.chat("word " * 500)).status_code == 200
    assert sim.stats().tokenize_calls == 0


async def test_with_no_config_a_100000_token_prompt_is_served_and_a_longer_one_refused(lab):
    sim = await lab.sim(prefill_tokens_per_s=1e7)
    gateway = await lab.gateway(sim)
    assert (await gateway.chat("word " * 100_000)).status_code == 200
    assert code(await gateway.chat("word " * 140_000)) == (413, "input_too_long")
    assert sim.stats().requests == 1


TOOL = {"type": "function", "function": {"name": "f", "description": "word " * 300}}
HIDDEN = {
    "Chinese": chat_body("这是一个很长的手册。" * 150),
    "tools": chat_body(tools=[TOOL] * 6),
    "a schema's keys": chat_body(tools=[{"properties": {f"key {n}": {} for n in range(900)}}]),
    "text under a picture's name": chat_body(tools=[{"image_url": "word " * 2000}]),
    "pictures": chat_body([picture(10), picture(10)]),
    "text beside a picture": chat_body([picture(10) | {"text": "word " * 2000}]),
    "a tool call": chat_body(messages=[{"tool_calls": [{"function": {"arguments": "a " * 2000}}]}]),
    "many empty messages": chat_body(messages=[{"role": "user", "content": ""}] * 400),
    "template variables": chat_body(chat_template_kwargs={"extra": "word " * 2000}),
}


@pytest.mark.parametrize("case", HIDDEN)
async def test_the_estimate_is_not_fooled_where_nothing_can_count(lab, case):
    engine = await lab.scripted(lambda exchange: exchange.reply())
    gateway = await lab.gateway(engine, limits=LIMIT)
    assert code(await gateway.post("/v1/chat/completions", HIDDEN[case])) == (413, "input_too_long")


async def test_a_pictures_bytes_are_not_taken_for_text(lab):
    gateway = await lab.gateway(
        await lab.sim(), limits=LIMIT, models={"sim": {"image_tokens": 700}}
    )
    content = [{"type": "text", "text": "What is this?"}, picture(2_000_000)]
    assert (await gateway.chat(content)).status_code == 200
    counted = (await gateway.post(COUNT, chat_body(content))).json()
    assert 700 < counted["input_tokens"] < 800
    assert not counted["exact"]


async def test_a_client_can_check_first_and_it_spends_nothing(lab):
    sim = await lab.sim()
    gateway = await lab.gateway(
        sim,
        tenants={"t": {"keys": ["k"], "rate": {"per_second": 0.001}}},
        lanes=[
            {"name": "short", "max_input_tokens": 100},
            {"name": "long", "max_input_tokens": 900},
        ],
    )
    key = {"x-api-key": "k"}
    counted = (await gateway.post(COUNT, chat_body("word " * 200), key)).json()
    too_long = (await gateway.post(COUNT, {"prompt": "word " * 30_000}, key)).json()
    used = (await gateway.chat("word " * 200, headers=key)).json()["usage"]["prompt_tokens"]
    assert counted == {
        "model": "sim",
        "input_tokens": used,
        "exact": True,
        "counted_by": "engine",
        "max_input_tokens": 900,
        "fits": True,
        "lane": "long",
    }
    assert (too_long["exact"], too_long["fits"], too_long["lane"]) == (True, False, None)


@pytest.fixture
def tokenizer(tmp_path):
    """One token for each word, and a template that adds two words to each message."""
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    described = {"version": "1.0", "added_tokens": [], "model": model}
    described["pre_tokenizer"] = {"type": "WhitespaceSplit"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    template = "{% for m in messages %}from {{ m.role }} {{ m.content }} {% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    return str(tmp_path)


async def counted_by(gateway, text, source):
    while (size := (await gateway.post(COUNT, chat_body(text))).json())["counted_by"] != source:
        pass
    return size


async def test_a_models_tokenizer_counts_short_and_long_prompts_through_its_template(
    lab, tokenizer
):
    gateway = await lab.gateway(await lab.scripted(), models={"sim": {"tokenizer": tokenizer}})
    for words in (3, 30_000):
        size = await counted_by(gateway, "word " * words, "tokenizer")
        assert (size["input_tokens"], size["exact"]) == (words + 2, True)


async def test_a_tokenizer_that_cannot_load_is_a_warning_and_the_engine_counts(lab, tmp_path):
    gateway = await lab.gateway(await lab.sim(), models={"sim": {"tokenizer": str(tmp_path)}})
    (warning,) = await until(lambda: gateway.status().warnings)
    assert "tokenizer.json" in warning
    assert (await gateway.post(COUNT, chat_body())).json()["counted_by"] == "engine"


async def test_a_worker_that_dies_is_replaced_and_no_request_fails(lab, tokenizer):
    engine = await lab.scripted(lambda exchange: exchange.reply())
    gateway = await lab.gateway(engine, models={"sim": {"tokenizer": tokenizer}})
    await counted_by(gateway, "word " * 30_000, "tokenizer")
    workers = [p for p in psutil.Process().children() if "backstay.gateway.jobs" in p.cmdline()]
    assert len(workers) == 3
    for worker in workers:
        worker.kill()
    assert (await gateway.chat("word " * 30_000)).status_code == 200
    await counted_by(gateway, "word " * 30_000, "tokenizer")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", chat_body(prompt="7" * 9000)),
        ("/v1/embeddings", chat_body(input="7" * 9000)),
        ("/v1/rerank", {"query": "word " * 100, "documents": ["a"] * 50}),
    ],
)
async def test_a_count_covers_all_that_the_engine_will_read(lab, path, body):
    gateway = await lab.gateway(await lab.sim(), limits=LIMIT)
    assert code(await gateway.post(path, body)) == (413, "input_too_long")


async def test_a_documents_source_is_not_taken_for_a_picture(lab):
    gateway = await lab.gateway(await lab.scripted(lambda e: e.reply([])), limits=LIMIT)
    body = {"query": "a", "documents": [{"text": "b", "source": "a.md"}] * 9}
    assert (await gateway.post("/v1/rerank", body)).status_code == 200


async def test_dense_text_does_not_overfill_a_small_memory(lab):
    sim = await lab.sim(context_tokens=1024, kv_tokens=1024)
    sim.set_fault("livelock")
    gateway = await lab.gateway(sim)
    replies = [gateway.chat("7" * 450, stream=True) for _ in range(3)]
    await gateway.queued(1)
    sim.clear_fault()
    assert [(await reply).status_code for reply in replies] == [200] * 3
