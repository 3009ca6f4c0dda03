"""Failover of `/v1/messages` and `/v1/responses` streams."""

from dataclasses import replace

import anthropic
import pytest

from tests.support import blocks, judge
from tests.support.blocks import MESSAGES, RESPONSES
from tests.support.breaks import ENGINES, break_once, fleet
from tests.support.scripted import event

PATHS = (MESSAGES, RESPONSES)
CONTINUED = [("llamacpp", MESSAGES), ("llamacpp", RESPONSES), ("vllm", RESPONSES)]
REPLAYED = [("vllm", MESSAGES), ("sglang", MESSAGES), ("sglang", RESPONSES)]
TOOLS = {
    MESSAGES: [{"name": "f", "input_schema": judge.SCHEMA}],
    RESPONSES: [{"type": "function", "name": "f", "parameters": judge.SCHEMA}],
}
SHORT = {"answer_tokens": 10, "reasoning_tokens": 6}


async def broken_once(gateway, sims, path, body, after, fault="cut", headers=None):
    reply = await break_once(sims, lambda: gateway.post(path, body, headers), fault, after)
    return blocks.hear(path, reply.text)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("has_tools", [False, True])
async def test_an_answer_broken_at_any_token_equals_the_uncut_one(lab, engine, path, has_tools):
    sims, gateway = await fleet(lab, engine, **SHORT)
    body = blocks.request(path, temperature=0, tools=TOOLS[path] if has_tools else None)
    uncut = blocks.hear(path, (await gateway.post(path, body)).text)
    assert uncut.reasoning and (uncut.arguments if has_tools else uncut.text)
    for after in range(min(20, uncut.usage["completion_tokens"] - 1)):
        fault = ("cut", "abort", "stream_error", "reset")[after % 4]
        heard = await broken_once(gateway, sims, path, body, after, fault)
        assert replace(heard, ids=len(heard.ids)) == replace(uncut, ids=1)
        record = gateway.records[-1]
        assert (record.outcome, len(record.attempts) > 1) == ("good", True)
        assert (record.input_tokens, record.output_tokens) == tuple(uncut.usage.values())


@pytest.mark.parametrize(("engine", "path"), CONTINUED)
async def test_a_sampled_answer_goes_on_from_exactly_what_was_sent(lab, engine, path):
    sims, gateway = await fleet(lab, engine, **SHORT)
    for after in range(1, 14):
        heard = await broken_once(gateway, sims, path, blocks.request(path, f"Q {after}"), after)
        as_chat = judge.request("reasoning", f"Q {after}")
        assert judge.is_whole("reasoning", as_chat, heard, sims[0].settings)


@pytest.mark.parametrize(("engine", "path"), REPLAYED)
async def test_where_an_engine_would_start_again_only_holding_saves_a_sample(lab, engine, path):
    tenants = {"flows": {"keys": ["flows"]}, "holds": {"keys": ["holds"], "hold": "unsafe"}}
    sims, gateway = await fleet(lab, engine, config={"tenants": tenants}, answer_tokens=80)
    body = blocks.request(path)
    lost = await broken_once(gateway, sims, path, body, 60, headers={"x-api-key": "flows"})
    assert "came out differently" in lost.error and not lost.finishes
    held = await broken_once(gateway, sims, path, body, 60, headers={"x-api-key": "holds"})
    assert judge.is_whole("reasoning", judge.request("reasoning"), held, sims[0].settings)


@pytest.mark.parametrize(("engine", "path"), CONTINUED)
async def test_it_survives_more_failures_and_keeps_to_its_limit(lab, engine, path):
    sims, gateway = await fleet(lab, engine, count=3)
    body = blocks.request(path, limit=27, temperature=0)
    uncut = blocks.hear(path, (await gateway.post(path, body)).text)
    for sim in sims:
        sim.set_fault("cut", after_tokens=10)
    heard = blocks.hear(path, (await gateway.post(path, body)).text)
    assert replace(heard, ids=len(heard.ids)) == replace(uncut, ids=1)
    assert gateway.records[-1].resumes >= 2


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("has_tools", [False, True])
async def test_the_official_clients_put_together_the_uncut_answer(lab, engine, path, has_tools):
    sims, gateway = await fleet(lab, engine, **SHORT)
    body = blocks.request(path, model="sim") | ({"tools": TOOLS[path]} if has_tools else {})
    del body["stream"]
    body["extra_body"] = {"temperature": 0}
    is_messages = path == MESSAGES
    claude = anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none", max_retries=0)

    async def ask():
        async with (claude.messages if is_messages else gpt.responses).stream(**body) as stream:
            whole = await (
                stream.get_final_message() if is_messages else stream.get_final_response()
            )
        parts = whole.content if is_messages else whole.output
        said = [part.model_dump(exclude={"id", "call_id"}, warnings=False) for part in parts]
        return said, whole.usage.output_tokens

    async with claude, gateway.openai() as gpt:
        uncut = await ask()
        for after in range(min(20, uncut[1] - 1)):
            assert await break_once(sims, ask, after=after) == uncut


def message_events(*texts):
    usage = {"input_tokens": 5, "output_tokens": 0}
    values = [
        {"type": "message_start", "message": {"id": "m", "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": t}}
            for t in texts
        ),
    ]
    return [event(value, value["type"]) for value in values]


def response_events(*texts):
    values = [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.added", "item": {"id": "i", "type": "message"}},
        {"type": "response.content_part.added", "item_id": "i", "part": {"type": "output_text"}},
        *({"type": "response.output_text.delta", "item_id": "i", "delta": t} for t in texts),
    ]
    return [event(value, value["type"]) for value in values]


@pytest.mark.parametrize(
    ("path", "fields", "finish"),
    [
        (MESSAGES, {"limit": 2}, "max_tokens"),
        (MESSAGES, {"stop_sequences": ["STOP"]}, "stop_sequence"),
        (RESPONSES, {"limit": 2}, "incomplete"),
        (RESPONSES, {"stop": "STOP"}, "completed"),
    ],
)
async def test_an_answer_that_ends_at_the_seam_is_closed_properly(lab, path, fields, finish):
    events_of = message_events if path == MESSAGES else response_events
    scripts = iter([events_of("Go", " ST"), events_of("O", "P it")])

    def answer(exchange):
        exchange.stream(*next(scripts)) if exchange.path == path else exchange.reply({}, 404)

    gateway = await lab.gateway(await lab.scripted(answer), each={"engine": "llamacpp"})
    heard = blocks.hear(path, (await gateway.post(path, blocks.request(path, **fields))).text)
    assert (heard.text, heard.finishes, heard.usage["completion_tokens"]) == ("Go ST", [finish], 2)


async def test_a_response_that_the_engine_never_announced_still_ends_with_an_id(lab):
    def answer(exchange):
        script = response_events("你", "好")[1:]
        exchange.stream(*script) if exchange.path == RESPONSES else exchange.reply({}, 404)

    gateway = await lab.gateway(await lab.scripted(answer), each={"engine": "llamacpp"})
    reply = await gateway.post(RESPONSES, blocks.request(RESPONSES, limit=2))
    heard = blocks.hear(RESPONSES, reply.text)
    assert (heard.text, heard.finishes, len(heard.ids)) == ("你好", ["incomplete"], 1)


async def test_a_schema_is_never_continued(lab):
    sims, gateway = await fleet(lab, reasoning_tokens=0)
    wanted = {"format": {"type": "json_schema", "name": "s", "schema": judge.SCHEMA}}
    body = blocks.request(RESPONSES, temperature=0) | {"text": wanted}
    heard = await broken_once(gateway, sims, RESPONSES, body, 12)
    assert judge.is_whole("JSON", body, heard, sims[0].settings)


@pytest.mark.parametrize("path", PATHS)
async def test_a_tool_call_that_was_not_held_cannot_be_saved(lab, path):
    tenants = {"t": {"keys": ["k"], "hold": "nothing"}}
    sims, gateway = await fleet(lab, config={"tenants": tenants}, reasoning_tokens=0)
    body = blocks.request(path, tools=TOOLS[path])
    heard = await broken_once(gateway, sims, path, body, 20, headers={"x-api-key": "k"})
    assert heard.arguments and "tool call" in heard.error
