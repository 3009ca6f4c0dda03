import json

import anthropic
import openai
import pytest

from backstay.sim.settings import ENGINES
from tests.sim.calls import (
    ASK,
    CHAT,
    SCHEMA,
    TOOLS,
    choices_of,
    finishes_of,
    pieces_of,
    running,
)

GREEDY = {"model": "sim", "temperature": 0}


@pytest.fixture(params=ENGINES)
async def sim(request):
    async with running(engine=request.param, reasoning_tokens=8) as sim:
        yield sim


async def test_a_chat_is_the_same_streamed_and_plain(sim):
    create = sim.openai.chat.completions.create
    plain = await create(messages=ASK, **GREEDY)
    stream = await create(
        messages=ASK, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    *chunks, last = [chunk async for chunk in stream]
    deltas = [chunk.choices[0].delta for chunk in chunks]
    message = plain.choices[0].message
    key = "reasoning" if sim.server.settings.engine == "vllm" else "reasoning_content"
    assert "".join(delta.content or "" for delta in deltas) == message.content != ""
    assert "".join(getattr(delta, key, "") for delta in deltas) == getattr(message, key) != ""
    assert chunks[-1].choices[0].finish_reason == plain.choices[0].finish_reason == "stop"
    assert (last.choices, last.usage.total_tokens) == ([], plain.usage.total_tokens)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
async def test_ignore_eos_runs_to_the_limit(sim, limit):
    reply = await sim.chat(ignore_eos=True, **{limit: 300})
    assert reply["usage"]["completion_tokens"] == 300
    assert reply["choices"][0]["finish_reason"] == "length"


async def test_min_tokens_puts_off_the_end(sim):
    reply = await sim.chat(min_tokens=200)
    assert reply["usage"]["completion_tokens"] == 201
    assert reply["choices"][0]["finish_reason"] == "stop"


async def test_a_stop_string_across_tokens_never_shows(sim):
    pieces = pieces_of(await sim.events())
    whole, stop = "".join(pieces), "".join(pieces[10:13])[1:]
    events = await sim.events(stop=[stop])
    assert "".join(pieces_of(events)) == await sim.text(stop=stop) == whole[: whole.index(stop)]
    assert finishes_of(events) == ["stop"]
    assert await sim.text(stop=whole[-3:] + "never") == whole


async def test_n_choices_differ_and_share_one_prompt(sim):
    one, three = await sim.chat(), await sim.chat(n=3, temperature=1, seed=1)
    assert len({choice["message"]["content"] for choice in three["choices"]}) == 3
    assert three["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]
    assert finishes_of(await sim.events(n=3)) == ["stop"] * 3


async def test_logprobs_spell_out_the_answer(sim):
    options = {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 9}
    choice = (await sim.chat(logprobs=True, top_logprobs=3, **options))["choices"][0]
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(e["bytes"]) for e in entries).decode() == choice["message"]["content"]
    assert {len(entry["top_logprobs"]) for entry in entries} == {3}


async def test_a_tool_call_streams_in_pieces_and_its_result_is_answered_in_text(sim):
    async with sim.openai.chat.completions.stream(messages=ASK, tools=TOOLS, **GREEDY) as stream:
        kinds = [event.type async for event in stream]
        choice = (await stream.get_final_completion()).choices[0]
    (call,) = choice.message.tool_calls
    assert kinds.count("tool_calls.function.arguments.delta") > 10
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "forecast")
    assert json.loads(call.function.arguments).keys() == {"city", "days"}
    said = (await sim.chat(tools=TOOLS))["choices"][0]["message"]
    assert said["tool_calls"][0]["function"]["arguments"] == call.function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "fog"}
    assert finishes_of(await sim.events(tools=TOOLS, messages=[*ASK, said, result])) == ["stop"]
    assert finishes_of(await sim.events(tools=TOOLS, tool_choice="none")) == ["stop"]


async def test_a_schema_shapes_the_answer(sim):
    wanted = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    assert json.loads(await sim.text(response_format=wanted))["days"] >= 1


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
async def test_completions_take_text_ids_and_batches(sim):
    create = sim.openai.completions.create
    body = {"prompt": "Once upon", "content": "Once upon"}
    ids = (await sim.http.post("/tokenize", json=body)).json()["tokens"]
    by_text = await create(prompt="Once upon", max_tokens=20, logprobs=2, **GREEDY)
    stream = await create(prompt=ids, max_tokens=20, stream=True, **GREEDY)
    batch = await create(prompt=["Twice", "Once upon"], max_tokens=20, **GREEDY)
    by_ids = "".join([chunk.choices[0].text async for chunk in stream])
    assert by_text.choices[0].text == by_ids == batch.choices[1].text != batch.choices[0].text
    assert by_text.usage.prompt_tokens == len(ids)


async def test_similar_texts_get_close_embeddings_in_either_encoding(sim):
    texts = ["the red boat sails", "the red boat sinks", "tax law"]
    packed = await sim.openai.embeddings.create(model="sim", input=texts)
    plain = await sim.openai.embeddings.create(model="sim", input=texts, encoding_format="float")
    a, b, c = (item.embedding for item in packed.data)
    assert a == pytest.approx(plain.data[0].embedding)
    assert sum(map(float.__mul__, a, b)) > 0.7 > sum(map(float.__mul__, a, c))
    assert packed.usage.prompt_tokens == 10


async def test_rerank_puts_the_closest_document_first(sim):
    body = {"query": "red boat", "documents": ["tax law", "a red boat", "a boat"], "top_n": 2}
    reply = (await sim.http.post("/v1/rerank", json=body)).json()
    results = reply if sim.server.settings.engine == "sglang" else reply["results"]
    assert [result["index"] for result in results] == [1, 2]


async def test_responses_are_the_same_streamed_and_plain(sim):
    plain = await sim.openai.responses.create(input=ASK[0]["content"], **GREEDY)
    async with sim.openai.responses.stream(input=ASK, **GREEDY) as stream:
        events = [event async for event in stream]
        final = await stream.get_final_response()
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == final.output_text == plain.output_text == await sim.text()
    assert [item.type for item in plain.output] == ["reasoning", "message"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    short = await sim.openai.responses.create(input="hi", max_output_tokens=2, **GREEDY)
    assert plain.status == "completed"
    assert short.status == (
        "completed" if sim.server.settings.engine == "llamacpp" else "incomplete"
    )


async def test_responses_call_tools(sim):
    tools = [{"type": "function", "name": "forecast", "parameters": SCHEMA}]
    async with sim.openai.responses.stream(input="hi", tools=tools, **GREEDY) as stream:
        call = (await stream.get_final_response()).output[-1]
    assert (call.name, json.loads(call.arguments).keys()) == ("forecast", {"city", "days"})


async def test_the_anthropic_client_streams_counts_and_calls_tools(sim):
    ask = {"model": "sim", "messages": ASK, "system": "Be brief."}
    options = {"max_tokens": 500, "extra_body": {"temperature": 0}}
    tools = [{"name": "forecast", "input_schema": SCHEMA}]
    async with anthropic.AsyncAnthropic(base_url=sim.server.url, api_key="x") as client:
        plain = await client.messages.create(**ask, **options)
        counted = await client.messages.count_tokens(**ask)
        async with client.messages.stream(**ask, **options) as stream:
            streamed = await stream.get_final_message()
        async with client.messages.stream(**ask, **options, tools=tools) as stream:
            called = await stream.get_final_message()
        with pytest.raises(anthropic.BadRequestError):
            await client.messages.create(model="sim", messages=[], max_tokens=1)
    assert [block.type for block in streamed.content] == ["thinking", "text"]
    assert streamed.content[1].text == plain.content[1].text
    assert (streamed.stop_reason, called.stop_reason) == ("end_turn", "tool_use")
    assert streamed.usage.output_tokens == plain.usage.output_tokens
    assert counted.input_tokens == plain.usage.input_tokens
    assert called.content[-1].input.keys() == {"city", "days"}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": "hi"},
        {"n": 10**6},
        {"temperature": -1},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}},
    ],
)
async def test_a_bad_field_is_a_400(sim, fields):
    with pytest.raises(openai.BadRequestError):
        await sim.openai.chat.completions.create(model="sim", messages=ASK, extra_body=fields)


async def test_broken_json_is_a_400_and_python_style_json_is_served(sim):
    for broken in (b"", b"{", b"[]", b"\xff", b'{"x":' + b"[" * 100_000):
        assert (await sim.http.post(CHAT, content=broken)).status_code == 400
    odd = rb'{"x": NaN, "messages": [{"role": "user", "content": "\ud800"}], "stream": true}'
    assert (await sim.http.post(CHAT, content=odd)).text.endswith("data: [DONE]\n\n")


async def test_vllm_ids_run_ahead_of_text_that_may_be_a_stop_string():
    async with running() as sim:
        first = pieces_of(await sim.events())[0]
        choices = choices_of(await sim.events(stop=first + "never", return_token_ids=True))
    assert (choices[1]["delta"]["content"], len(choices[1]["token_ids"])) == ("", 1)
