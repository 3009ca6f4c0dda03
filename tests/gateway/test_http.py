import asyncio
import json

import pytest

from backstay.config.schema import Config
from tests.support.gateway import CHAT, chat_body, code, until
from tests.support.scripted import DONE, delta

BODY = json.dumps(chat_body()).encode()
POST = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
WHOLE = POST + b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY)


@pytest.fixture
async def engine(lab):
    return await lab.scripted(lambda exchange: exchange.reply())


async def answer(reader):
    """The status and JSON of the next reply."""
    head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 30)
    length = int(head.lower().split(b"content-length: ")[1].split(b"\r\n")[0])
    return int(head.split()[1]), json.loads(await reader.readexactly(length))


async def test_a_connection_is_kept_alive_and_pipelined_requests_are_answered_in_order(lab, engine):
    gateway = await lab.gateway(engine)
    reader, writer = await gateway.connect(WHOLE + b"GET /nope HTTP/1.1\r\n\r\n")
    assert [(await answer(reader))[0] for _ in range(2)] == [200, 404]
    reader, writer = await gateway.connect(WHOLE + b"GET /healthz HTTP/1.1\r\n\r\n")
    assert "choices" in (await answer(reader))[1]
    assert (await answer(reader))[1] == {"status": "alive"}
    writer.write(WHOLE)
    assert (await answer(reader))[0] == 200


async def test_a_chunked_upload_arrives_whole_however_it_is_cut(lab, engine):
    gateway = await lab.gateway(engine)
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in BODY)
    reader, writer = await gateway.connect()
    for byte in POST + b"transfer-encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n":
        writer.write(bytes([byte]))
        await asyncio.sleep(0)
    assert (await answer(reader))[0] == 200
    assert engine.seen[0].json == chat_body()


async def test_expect_continue_is_granted_or_refused_before_the_body_is_sent(lab, engine):
    gateway = await lab.gateway(engine, tenants={"t": {"keys": ["k"]}})
    expect = b"expect: 100-continue\r\ncontent-length: %d\r\n\r\n"
    reader, writer = await gateway.connect(POST + b"x-api-key: k\r\n" + expect % len(BODY))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(BODY)
    assert (await answer(reader))[0] == 200
    writer.write(POST + b"x-api-key: k\r\n" + expect % 10**12)
    assert (await answer(reader))[0] == 413
    reader, writer = await gateway.connect(POST + expect % len(BODY))
    assert (await answer(reader))[0] == 401


async def test_an_offer_of_http2_is_declined_and_the_body_still_read(lab, engine):
    gateway = await lab.gateway(engine)
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n"
    reader, writer = await gateway.connect(WHOLE.replace(POST, POST + offer) * 2)
    assert [(await answer(reader))[0] for _ in range(2)] == [200, 200]
    writer.close()


async def test_http_1_0_gets_a_stream_without_chunks(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine)
    reader, writer = await gateway.connect(WHOLE.replace(b"HTTP/1.1", b"HTTP/1.0"))
    exchange = await engine.next()
    exchange.begin(delta("a"))
    await reader.readuntil(b"\r\n\r\n")
    exchange.end(delta("b", "stop"), DONE)
    assert await reader.read() == delta("a") + delta("b", "stop") + DONE
    writer.close()


BAD_HTTP = {
    "not HTTP": (b"hello there\r\n\r\n", 400),
    "TLS on a plain port": (b"\x16\x03\x01\x02\x00\x01", 400),
    "two lengths": (POST + b"content-length: 2\r\ncontent-length: 3\r\n\r\n{}", 400),
    "a length and chunks": (POST + b"content-length: 2\r\ntransfer-encoding: chunked\r\n\r\n", 400),
    "a negative length": (POST + b"content-length: -1\r\n\r\n", 400),
    "a length of many zeros": (POST + b"content-length: %b2\r\n\r\n{}" % (b"0" * 5000), 400),
    "a bad chunk": (POST + b"transfer-encoding: chunked\r\n\r\nzz\r\n", 400),
    "a space in a name": (POST + b"content-length : 2\r\n\r\n{}", 400),
    "CONNECT": (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
    "a huge header": (POST + b"x: %b\r\n\r\n" % (b"y" * 70_000), 431),
    "an endless header": (POST + b"x: " + b"y" * 700_000, 431),
    "many headers": (POST + b"x: y\r\n" * 20_000 + b"\r\n", 431),
    "a huge path": (b"GET /%b HTTP/1.1\r\n\r\n" % (b"y" * 70_000), 431),
    "an endless trailer": (
        POST + b"transfer-encoding: chunked\r\n\r\n0\r\nx: " + b"y" * 700_000,
        431,
    ),
    "a declared huge body": (POST + b"content-length: 3000000\r\n\r\n" + b"x" * 3_000_000, 413),
    "a chunked huge body": (
        POST + b"transfer-encoding: chunked\r\n\r\nFFFFFF\r\n" + b"x" * 3_000_000,
        413,
    ),
    "a compressed body": (POST + b"content-encoding: gzip\r\ncontent-length: 2\r\n\r\n{}", 415),
    "a stalled head": (POST, 408),
    "a stalled body": (WHOLE[:-5], 408),
}


@pytest.mark.parametrize("case", BAD_HTTP)
async def test_bad_http_gets_a_clear_refusal_and_holds_nothing(lab, engine, case):
    data, expected = BAD_HTTP[case]
    timeout_s = 0.2 if expected == 408 else 30
    gateway = await lab.gateway(
        engine, limits={"max_body_size": "2MB", "upload_timeout": timeout_s}
    )
    reader, writer = await gateway.connect(data)
    status, body = await answer(reader)
    assert status == expected
    assert body["error"]["message"].endswith(".")
    assert not any(gateway.counters())
    assert engine.seen == []
    writer.close()
    await until(lambda: gateway.status().connections == 0)


async def test_a_trickle_cannot_hold_an_upload_open(lab, engine):
    gateway = await lab.gateway(engine, limits={"upload_timeout": 0.2})
    reader, writer = await gateway.connect(POST + b"content-length: 100000\r\n\r\n")
    refused = asyncio.create_task(answer(reader))
    while not refused.done():
        writer.write(b" ")
        await asyncio.sleep(0.02)
    assert refused.result()[0] == 408


BAD_BODIES = {
    b"": "not valid JSON",
    b'{"messages": [': "not valid JSON",
    b"[]": "must be a JSON object",
    b'{"messages":[{"content":"\xff"}]}': "UTF-8",
    b'{"model":"sim"}': "'messages' is required",
    b'{"messages":"hi"}': "must be an array",
    b'{"messages":[]}': "one or more objects",
    b'{"messages":["hi"]}': "one or more objects",
    b'{"messages":[{}],"model":7}': "'model' must be a string",
    b'{"messages":[{}],"stream":"yes"}': "'stream' must be true or false",
    b'{"messages":[{}],"max_tokens":"9"}': "whole number",
    b'{"messages":[{}],"n":0}': "from 1 to",
    b'{"messages":[{}],"Max_Tokens":9999}': "as 'max_tokens'",
    b'{"messages":[{}],"x":%b}' % (b"[" * 200 + b"]" * 200): "128 levels",
    b'{"messages":[{"content":%b}]}' % (b"[" * 200 + b"]" * 200): "128 levels",
    b'{"messages":%b' % (b"[" * 50_000): "128 levels",
    b'{"messages":%b' % (b"[" * 900_000): "128 levels",
    b"{%b}" % b",".join(b'"%d":1' % n for n in range(300)): "limit is 256",
}


async def test_a_bad_body_gets_a_400_that_names_the_cause(lab, engine):
    gateway = await lab.gateway(engine)
    for body, cause in BAD_BODIES.items():
        reply = await gateway.post(CHAT, body)
        assert code(reply) == (400, "invalid_request")
        assert cause in reply.json()["error"]["message"]
    assert {record.outcome for record in gateway.records} == {"malformed"}
    assert engine.seen == []


async def test_large_bodies_cannot_use_the_memory_that_small_ones_need(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, limits={"max_body_size": "2MB", "body_memory": "4MB"})
    held = gateway.chat("x" * 1_900_000)
    exchange = await engine.next()
    assert code(await gateway.chat("x" * 1_900_000)) == (503, "overloaded")
    small = gateway.chat()
    (await engine.next()).reply()
    exchange.reply()
    assert [(await reply).status_code for reply in (small, held)] == [200, 200]


async def test_connections_are_bounded_and_idle_ones_closed(lab, engine):
    gateway = await lab.gateway(engine, limits={"max_connections": 1, "idle_timeout": 1})
    (first, _kept), (second, _also_kept) = await gateway.connect(), await gateway.connect()
    assert (await answer(second))[0] == 503
    assert await first.read() == b""


async def test_a_web_page_reaches_a_keyless_gateway_only_if_its_origin_is_listed(lab, engine):
    gateway = await lab.gateway(
        engine, cors={"origins": ["https://app.example"]}, allowed_hosts=["llm.example"]
    )
    listed = {"origin": "https://app.example", "access-control-request-headers": "x-a"}
    preflight = await gateway.client.options(CHAT, headers=listed)
    assert preflight.headers["access-control-allow-headers"] == "x-a"
    for reply in (
        preflight,
        await gateway.chat(headers=listed),
        await gateway.post(CHAT, b"", listed),
    ):
        assert reply.headers["access-control-allow-origin"] == "https://app.example"
    for headers in ({"origin": "https://other.example"}, {"host": "other.example:8080"}):
        reply = await gateway.chat(headers=headers)
        assert code(reply) == (403, "forbidden")
        assert "access-control-allow-origin" not in reply.headers
    for host in ("llm.example", "localhost:1", "[::1]:1"):
        assert (await gateway.chat(headers={"host": host})).status_code == 200


async def test_no_tenant_and_no_stranger_can_use_up_the_memory_for_bodies(lab, engine):
    tenants = {name: {"keys": [name]} for name in "tu"}
    limits = {"max_body_size": "100KB", "body_memory": "400KB"}
    gateway = await lab.gateway(engine, tenants=tenants, limits=limits)
    unfinished = b"content-length: 100000\r\n\r\n" + b" " * 99_000
    reader, _writer = await gateway.connect(b"GET /healthz HTTP/1.1\r\n" + unfinished)
    assert (await answer(reader))[0] == 400
    held = [await gateway.connect(POST + b"x-api-key: t\r\n" + unfinished) for _ in range(2)]
    await until(lambda: gateway.status().body_bytes == 198_000)
    assert (await gateway.chat("x" * 50_000, headers={"x-api-key": "t"})).status_code == 503
    assert (await gateway.chat("x" * 50_000, headers={"x-api-key": "u"})).status_code == 200
    for _, writer in held:
        writer.close()


async def test_each_request_on_a_connection_is_judged_by_its_own_key_and_the_current_config(
    lab, engine
):
    gateway = await lab.gateway(engine, tenants={name: {"keys": [name]} for name in "tu"})
    reader, writer = await gateway.connect()

    async def status(key):
        writer.write(WHOLE.replace(POST, POST + b"x-api-key: %b\r\n" % key))
        return (await answer(reader))[0]

    assert [await status(key) for key in (b"t", b"t", b"u", b"u")] == [200] * 4
    assert [record.tenant for record in gateway.records] == list("ttuu")
    revoked = Config(replicas=[{"name": "a", "url": engine.url}], tenants={"t": {"keys": ["t"]}})
    await gateway.gateway.reconfigure(revoked)
    assert await status(b"u") == 401
