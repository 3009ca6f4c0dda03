import asyncio
import json

import pytest

from backstay.engines import llamacpp
from backstay.engines.detect import detect
from backstay.engines.dialect import NotReady
from backstay.engines.tokenizer import Tokenizer
from backstay.records.engine import Description, Load, ServedModel
from backstay.runtime.gguf_model import MODEL
from tests.engines.fetching import billed, over_http, raw, raw_fields
from tests.support.llamacpp import free_port, llama_server, needing_real, running, server_and_model

pytestmark = pytest.mark.real

PROMPTS = {
    "english": "It's 42 miles to the harbour.",
    "chinese": "今天天气好",
    "emoji": "Ship it 🚀👩‍💻",
    "code": 'def f(x):\n\treturn {"a": x}  # ok\n',
}


@pytest.fixture(scope="module")
def server():
    with llama_server() as started:
        yield started


@pytest.fixture(scope="module")
def tokenizer(server):
    with needing_real():
        return Tokenizer.load(MODEL)


@pytest.fixture
async def fetch(server):
    async with over_http(server.url) as fetch:
        yield fetch


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.05)


async def props(fetch):
    return json.loads((await fetch("/props", None)).body)


async def test_it_is_detected_and_described(fetch):
    assert await detect(fetch) == "llamacpp"
    assert await llamacpp.describe(fetch) == Description((ServedModel("smol", 2048),), 2, 4096)


@pytest.mark.parametrize("text", PROMPTS.values(), ids=PROMPTS)
async def test_both_counts_of_a_chat_equal_its_usage(fetch, tokenizer, text):
    messages = [{"role": "user", "content": text}]
    usage = await billed(fetch, "/v1/chat/completions", messages=messages)
    assert await llamacpp.count_chat(fetch, "smol", raw_fields(messages=messages)) == usage
    assert tokenizer.count_chat({"messages": messages}) == usage


@pytest.mark.parametrize("text", PROMPTS.values(), ids=PROMPTS)
async def test_both_counts_of_a_text_equal_its_usage(fetch, tokenizer, text):
    usage = await billed(fetch, "/v1/completions", prompt=text)
    assert await llamacpp.count_text(fetch, "smol", raw(text)) == usage
    assert tokenizer.count_text(text) == usage


async def test_both_counts_of_a_continued_answer_equal_its_usage(fetch, tokenizer):
    parts = [{"type": "text", "text": "Count"}, {"type": "text", "text": "to five"}]
    fields = {
        "messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "1,"}],
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    usage = await billed(fetch, "/v1/chat/completions", **fields)
    assert await llamacpp.count_chat(fetch, "smol", raw_fields(**fields)) == usage
    assert tokenizer.count_chat(fields) == usage


async def test_tools_and_template_variables_are_counted(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
        "{% for message in messages %}{{ message.content }}{% endfor %}{{ mood }}"
    )
    plain = {"messages": [{"role": "user", "content": "Hi"}]}
    tool = {"type": "function", "function": {"name": "get_time", "parameters": {}}}
    counts = []
    with llama_server("--chat-template-file", template) as server:
        async with over_http(server.url) as fetch:
            for extra in ({}, {"tools": [tool]}, {"chat_template_kwargs": {"mood": " so glad"}}):
                counts.append(await billed(fetch, "/v1/chat/completions", **plain, **extra))
                fields = raw_fields(**plain, **extra)
                assert await llamacpp.count_chat(fetch, "smol", fields) == counts[-1]
    assert min(counts[1:]) > counts[0]


async def test_a_third_request_for_two_slots_shows_as_waiting():
    endless = json.dumps({"prompt": "1", "max_tokens": 2000, "ignore_eos": True}).encode()
    with llama_server() as server:
        async with over_http(server.url) as fetch:
            assert await llamacpp.poll(fetch) == Load(0, 0, steps=0, batches=0)

            async def full():
                load = await llamacpp.poll(fetch)
                return (load.running, load.waiting) == (2, 1) and load.steps > 0

            calls = [asyncio.create_task(fetch("/v1/completions", endless)) for _ in range(3)]
            try:
                await until(full)
            finally:
                server.process.kill()
                await asyncio.gather(*calls, return_exceptions=True)


async def test_with_default_flags_slots_give_the_load_and_share_one_context():
    server, model = server_and_model()
    port = free_port()
    with running([server, "-m", model, "--port", str(port), "-c", "1024"], port) as started:
        async with over_http(started.url) as fetch:
            described = await llamacpp.describe(fetch)
            assert (described.slots, described.kv_tokens) == (4, 1024)
            assert await llamacpp.poll(fetch) == Load(running=0)


async def test_a_refused_key_says_what_to_set():
    with llama_server("--api-key", "right") as server:
        async with over_http(server.url, "wrong") as fetch:
            for ask in (detect, llamacpp.describe, llamacpp.poll):
                with pytest.raises(NotReady, match="api_key"):
                    await ask(fetch)
        async with over_http(server.url, "right") as fetch:
            assert await detect(fetch) == "llamacpp"


async def test_a_sleeping_server_is_ready_and_stays_asleep():
    with llama_server("--sleep-idle-seconds", 1) as server:
        async with over_http(server.url) as fetch:

            async def asleep():
                return (await props(fetch))["is_sleeping"]

            await until(asleep)
            assert await detect(fetch) == "llamacpp"
            assert (await llamacpp.describe(fetch)).slots == 2
            assert await llamacpp.poll(fetch) == Load(0, 0)
            assert await asleep()


async def test_a_router_loads_a_model_only_for_a_request(tmp_path, monkeypatch):
    server, model = server_and_model()
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "empty"))  # it lists cached models too
    (tmp_path / "tiny.gguf").symlink_to(model)
    port = free_port()
    arguments = [server, "--models-dir", tmp_path, "--port", str(port), "-c", "512", "-t", "1"]
    with running(arguments, port) as started:
        async with over_http(started.url) as fetch:
            assert await detect(fetch) == "llamacpp"
            assert await llamacpp.describe(fetch) == Description((ServedModel("tiny"),))
            assert await llamacpp.count_text(fetch, "tiny", raw("Hello there")) is None
            listed = json.loads((await fetch("/v1/models", None)).body)
            assert listed["data"][0]["status"]["value"] == "unloaded"

            usage = await billed(fetch, "/v1/completions", model="tiny", prompt="Hello there")
            assert await llamacpp.count_text(fetch, "tiny", raw("Hello there")) == usage
            assert await llamacpp.describe(fetch) == Description((ServedModel("tiny", 512),))
