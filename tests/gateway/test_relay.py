import asyncio
import json
import ssl

import anthropic
import openai
import pytest
import trustme

from tests.support.gateway import CHAT, chat_body, code, events, text_of, until
from tests.support.scripted import DONE, completion, delta, event

ENGINES = ("vllm", "sglang", "llamacpp")
HELLO = [{"role": "user", "content": "Hello"}]


def at_once(exchange):
    exchange.reply()


@pytest.mark.parametrize("engine", ENGINES)
async def test_the_openai_client_gets_what_the_engine_would_have_given_it(lab, engine):
    sim = await lab.sim(engine=engine)
    gateway = await lab.gateway(sim)
    asked = {"model": "sim", "temperature": 0}
    async with (
        gateway.openai() as client,
        openai.AsyncOpenAI(base_url=sim.url + "/v1", api_key="x") as direct,
    ):
        expected = (await direct.chat.completions.create(messages=HELLO, **asked)).choices[0]
        plain = await client.chat.completions.create(messages=HELLO, **asked)
        stream = await client.chat.completions.create(messages=HELLO, stream=True, **asked)
        streamed = [chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices]
        assert plain.choices[0].message.content == "".join(streamed) == expected.message.content

        expected = (await direct.completions.create(prompt="Once", **asked)).choices[0].text
        stream = await client.completions.create(prompt="Once", stream=True, **asked)
        assert "".join([c.choices[0].text async for c in stream if c.choices]) == expected
        assert (await client.completions.create(prompt="Once", **asked)).choices[0].text == expected

        vectors = await client.embeddings.create(model="sim", input=["a", "b"])
        assert vectors.data == (await direct.embeddings.create(model="sim", input=["a", "b"])).data
        assert [model.id async for model in client.models.list()] == ["sim"]
        assert (await client.models.retrieve("sim")).id == "sim"
    assert [record.outcome for record in gateway.records] == ["good"] * 5


@pytest.mark.parametrize("engine", ENGINES)
async def test_responses_messages_and_rerank_are_relayed(lab, engine):
    gateway = await lab.gateway(await lab.sim(engine=engine))
    asked = {"model": "sim", "extra_body": {"temperature": 0}}
    async with gateway.openai() as client:
        plain = await client.responses.create(input="Hello", **asked)
        stream = await client.responses.create(input="Hello", stream=True, **asked)
        pieces = [e.delta async for e in stream if e.type == "response.output_text.delta"]
        assert "".join(pieces) == plain.output_text != ""
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="x") as client:
        plain = await client.messages.create(messages=HELLO, max_tokens=50, **asked)
        async with client.messages.stream(messages=HELLO, max_tokens=50, **asked) as stream:
            assert await stream.get_final_text() == plain.content[0].text
        counted = await client.messages.count_tokens(model="sim", messages=HELLO)
        assert counted.input_tokens == gateway.records[2].input_tokens
    ranked = await gateway.post(
        "/v1/rerank", {"model": "sim", "query": "a", "documents": ["a", "b"]}
    )
    assert ranked.status_code == 200
    assert [(record.api, record.outcome) for record in gateway.records] == [
        (api, "good") for api in ("responses", "responses", "messages", "messages", "rerank")
    ]


async def test_each_api_refuses_in_its_own_shape(lab):
    gateway = await lab.gateway(await lab.sim())
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="x") as client:
        with pytest.raises(anthropic.NotFoundError) as caught:
            await client.messages.create(model="other", messages=HELLO, max_tokens=5)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "not_found_error"
    reply = await gateway.post("/v1/responses", {"model": "other", "input": "Hi"})
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert reply.headers["x-request-id"] == gateway.records[-1].id


async def test_a_broken_stream_makes_each_client_raise(lab):
    sim = await lab.sim()
    sim.set_fault("cut", after_tokens=3)
    gateway = await lab.gateway(sim, retry={"attempts": 1})
    async with gateway.openai() as client:
        for stream in (
            await client.chat.completions.create(model="sim", messages=HELLO, stream=True),
            await client.responses.create(model="sim", input="Hello", stream=True),
        ):
            with pytest.raises(openai.APIError, match="broke off"):
                [_ async for _ in stream]
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="x") as client:
        with pytest.raises(anthropic.APIStatusError, match="broke off"):
            async with client.messages.stream(model="sim", messages=HELLO, max_tokens=50) as stream:
                await stream.get_final_text()


@pytest.mark.parametrize("field", ["previous_response_id", "conversation", "background"])
async def test_responses_are_stateless(lab, field):
    engine = await lab.scripted(lambda exchange: exchange.reply({"status": "completed"}))
    gateway = await lab.gateway(engine)
    reply = await gateway.post("/v1/responses", {"model": "sim", "input": "Hi", field: "x"})
    assert code(reply) == (400, "invalid_request")
    assert "whole input" in reply.text
    await gateway.post("/v1/responses", {"model": "sim", "input": "Hi", "store": True, field: None})
    assert [exchange.json["store"] for exchange in engine.seen] == [False]


async def test_key_order_large_numbers_and_unknown_fields_go_up_untouched(lab):
    engine = await lab.scripted(at_once)
    gateway = await lab.gateway(engine)
    body = (
        b'{"zeta":NaN,"model":"sim","messages":[{"role":"user","content":"\\ud83d"}],'
        b'"response_format":{"schema":{"reason":1,"answer":2}},"seed":123456789012345678901234567890}'
    )
    assert (await gateway.post(CHAT, body)).status_code == 200
    assert engine.seen[0].body == body


async def test_a_field_that_an_engine_upgrade_adds_comes_back_untouched(lab):
    plain = (
        b'{"new":{"z":-Infinity,"a":1},"choices":[{"index":"0","finish_reason":"eos"}],"usage":7}'
    )
    pieces = [b'data: {"choices":[{"delta":{"content":"\\udc00"},"x":NaN}]}\n\n', b"data: odd\n\n"]
    pieces += [delta(finish="eos"), DONE]
    engine = await lab.scripted(
        lambda e: e.stream(*pieces) if e.json.get("stream") else e.reply(plain)
    )
    gateway = await lab.gateway(engine)
    assert (await gateway.chat()).content == plain
    assert (await gateway.chat(stream=True)).content == b"".join(pieces)


async def test_a_read_that_ends_inside_a_character_does_no_harm(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine)
    reply = gateway.chat(stream=True)
    exchange = await engine.next()
    exchange.begin()
    for byte in delta("你好🙂") + delta(finish="stop") + DONE:
        exchange.send(bytes([byte]))
        await asyncio.sleep(0)
    assert text_of(await reply) == "你好🙂"


async def test_a_token_reaches_the_caller_before_the_next_is_made(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine)
    request = gateway.client.build_request("POST", CHAT, json=chat_body(stream=True))
    sending = asyncio.create_task(gateway.client.send(request, stream=True))
    exchange = await engine.next()
    exchange.begin(delta("one"))
    chunks = (await sending).aiter_raw()
    assert await anext(chunks) == delta("one")
    exchange.send(b": ping\n\n")
    assert await anext(chunks) == b": ping\n\n"
    exchange.end(delta(finish="stop"))
    assert b"".join([chunk async for chunk in chunks]) == delta(finish="stop") + DONE


async def test_only_the_replicas_own_key_goes_upstream(lab):
    engine = await lab.scripted(at_once)
    gateway = await lab.gateway(
        {"url": engine.url + "/base/v1", "api_key": "theirs"}, tenants={"t": {"keys": ["mine"]}}
    )
    headers = {"authorization": "Bearer mine", "x-api-key": "mine", "x-backstay-user": "ann"}
    headers |= {"cookie": "mine", "traceparent": "00-1-2-01"}
    reply = await gateway.chat(headers=headers)
    assert reply.headers["x-backstay-replica"] == "a"
    sent = engine.seen[0]
    assert sent.path == "/base" + CHAT
    assert sent.headers["authorization"] == "Bearer theirs"
    assert sent.headers["traceparent"] == "00-1-2-01"
    assert not {"mine", "ann"} & set(sent.headers.values())


async def test_fields_that_get_round_isolation_are_the_gateways_to_set(lab):
    engine = await lab.scripted(at_once)
    gateway = await lab.gateway(engine, tenants={"t": {"keys": ["t"]}, "u": {"keys": ["u"]}})
    sly = {"priority": -9, "id_slot": 0, "kv_transfer_params": {}, "cache_salt": "shared"}
    sly["vllm_xargs"] = {"kv_transfer_params": {}}
    for key in "ttu":
        await gateway.chat(headers={"x-api-key": key}, **sly)
    first, again, other = (exchange.json for exchange in engine.seen)
    assert first.keys() == {"model", "messages", "cache_salt"}
    assert first["cache_salt"] == again["cache_salt"] != other["cache_salt"]


async def test_no_other_engine_path_is_forwarded(lab):
    engine = await lab.scripted(at_once)
    gateway = await lab.gateway(engine)
    for path in ("/sleep", "/v1/load_lora_adapter", "/v1/models/../../sleep", "/tokenize"):
        assert (await gateway.post(path, {})).status_code in (404, 405)
    assert code(await gateway.client.get(CHAT)) == (405, "method_not_allowed")
    assert engine.seen == []


async def test_upstream_connections_are_reused(lab):
    engine = await lab.scripted(lambda e: e.stream(delta("a", "stop"), DONE))
    gateway = await lab.gateway(engine, poll_interval=60)
    for _ in range(5):
        await gateway.chat(stream=True)
    assert len({exchange.writer for exchange in engine.seen}) == 1


async def test_an_answer_framed_by_closing_the_connection_is_whole(lab):
    def answer(exchange):
        exchange.writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(completion()).encode())
        exchange.writer.close()

    gateway = await lab.gateway(await lab.scripted(answer))
    assert (await gateway.chat()).json() == completion()


async def test_a_large_plain_answer_flows_through_whole(lab):
    vectors = {"data": [{"embedding": [0.25] * 900_000}], "usage": {"prompt_tokens": 77}}
    gateway = await lab.gateway(await lab.scripted(lambda exchange: exchange.reply(vectors)))
    assert (await gateway.post("/v1/embeddings", {"input": "a"})).json() == vectors
    assert (gateway.records[0].outcome, gateway.records[0].input_tokens) == ("good", 77)


async def test_a_large_body_goes_up_whole(lab):
    engine = await lab.scripted(at_once)
    gateway = await lab.gateway(engine)
    body = chat_body("文 word" * 400_000, tools=[{"description": "x" * 9000}], seed=1)
    assert (await gateway.post(CHAT, body)).status_code == 200
    assert list(engine.seen[0].json.items()) == list(body.items())


async def test_tls_works_on_either_side_and_an_untrusted_replica_is_not_used(lab, tmp_path):
    authority, pem, ca = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    sim = await lab.sim(tls=(pem, pem), api_key="k")
    gateway = await lab.gateway(
        {"url": sim.url, "api_key": "k", "tls": {"ca": ca}},
        {"url": sim.url, "api_key": "k"},
        tls={"cert": pem, "key": pem},
        verify=ssl.create_default_context(cafile=ca),
    )
    assert events(await gateway.chat(stream=True))[-1] == "[DONE]"
    assert code(await gateway.post(CHAT, b"{")) == (400, "invalid_request")
    trusted, untrusted = gateway.status().replicas
    assert (trusted.state, untrusted.state) == ("ready", "down")
    assert "tls.ca" in untrusted.reason


async def test_a_slow_reader_holds_the_engine_back_and_loses_nothing(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine)
    request = gateway.client.build_request("POST", CHAT, json=chat_body(stream=True))
    sending = asyncio.create_task(gateway.client.send(request, stream=True))
    exchange = await engine.next()
    piece = delta("x" * 50_000)
    exchange.begin(piece)
    reply, sent = await sending, 1
    while True:
        exchange.send(piece)
        sent += 1
        assert sent < 2000, "the gateway took 100 MB that its caller was not reading"
        try:
            await asyncio.wait_for(exchange.writer.drain(), 0.5)
        except TimeoutError:
            break
    exchange.end(delta(finish="stop"), DONE)
    await reply.aread()
    assert len(text_of(reply)) == sent * 50_000


async def test_a_caller_who_stops_reading_is_dropped(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, limits={"slow_reader_timeout": 0.2})
    request = gateway.client.build_request("POST", CHAT, json=chat_body(stream=True))
    sending = asyncio.create_task(gateway.client.send(request, stream=True))
    exchange = await engine.next()
    exchange.begin(*[delta("x" * 50_000)] * 800)
    reply = await sending
    await until(lambda: gateway.records)
    assert gateway.records[0].outcome == "cancelled"
    await reply.aclose()


@pytest.mark.parametrize("phase", ["before the first token", "mid-stream", "in a plain call"])
async def test_a_caller_who_leaves_frees_everything_and_stops_the_engine(lab, phase):
    engine = await lab.scripted()
    gateway = await lab.gateway(
        engine, limits={"per_user_concurrency": 1}, breaker={"threshold": 1}
    )
    reply = gateway.chat(stream=phase != "in a plain call", user="ann")
    exchange = await engine.next()
    if phase == "mid-stream":
        before = gateway.status().replicas[0].tokens_in_flight
        exchange.begin(delta("one"))
        await until(lambda: gateway.status().replicas[0].tokens_in_flight == before + 1)
    reply.cancel()
    await exchange.closed.wait()
    await gateway.settled()
    assert gateway.records[0].outcome == "cancelled"
    engine.answer = at_once
    assert (await gateway.chat(user="ann")).status_code == 200


async def test_a_caller_who_leaves_the_queue_reaches_no_engine(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, each={"max_concurrency": 1})
    first = gateway.chat()
    exchange = await engine.next()
    second = gateway.chat()
    await gateway.queued(1)
    second.cancel()
    await gateway.queued(0)
    exchange.reply()
    await first
    assert len(engine.seen) == 1


async def test_a_stop_lets_open_streams_finish_and_then_ends_the_rest_with_an_error(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine)
    quick = gateway.chat(stream=True)
    finishing = await engine.next()
    slow = gateway.chat(stream=True)
    (await engine.next()).begin(delta("never"))
    stopping = asyncio.create_task(gateway.gateway.stop(60))
    await until(lambda: gateway.status().draining)
    finishing.stream(delta("whole", "stop"), DONE)
    assert text_of(await quick) == "whole"
    assert not gateway.status().ready
    gateway.gateway.hurry()
    assert events(await slow)[-1]["error"]["code"] == "unavailable"
    await stopping


async def test_records_hold_no_prompt_answer_user_or_key(lab, caplog):
    engine = await lab.scripted(lambda e: e.stream(delta("secret"), event({"error": "secret"})))
    gateway = await lab.gateway(engine, tenants={"t": {"keys": ["secret"]}})
    await gateway.chat("secret", user="secret", stream=True, headers={"x-api-key": "secret"})
    await gateway.chat(model="secret", headers={"x-api-key": "secret"})
    assert len(gateway.records) == 2
    assert "secret" not in repr(gateway.records) + repr(gateway.status()) + caplog.text
