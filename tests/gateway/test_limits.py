import asyncio
from hashlib import sha256
from pathlib import Path

import pytest

from backstay.config.load import load_config
from tests.support.gateway import CHAT, code, until
from tests.support.scripted import completion

KEY = {"authorization": "Bearer k"}
EXAMPLE = load_config(Path(__file__).parents[2] / "examples" / "isolation.yaml")
ISOLATION = EXAMPLE.model_dump(include={"limits", "lanes"})


def tenant(**limits):
    return {"t": {"keys": ["k"], **limits}}


@pytest.fixture
async def engine(lab):
    return await lab.scripted(lambda exchange: exchange.reply(), models=["sim", "other"])


async def test_a_key_is_needed_once_there_are_tenants(lab, engine):
    hashed = "sha256:" + sha256(b"two").hexdigest()
    gateway = await lab.gateway(engine, tenants={"a": {"keys": ["one"]}, "b": {"keys": [hashed]}})
    await gateway.chat(headers={"authorization": "bearer one"})
    await gateway.chat(headers={"x-api-key": "two"})
    for headers in ({}, {"x-api-key": hashed}, {"authorization": "Basic one"}):
        assert code(await gateway.chat(headers=headers)) == (401, "invalid_api_key")
    assert [record.tenant for record in gateway.records] == ["a", "b", "", "", ""]
    assert gateway.records[-1].outcome == "unauthenticated"
    assert (await gateway.client.get("/v1/models")).status_code == 401
    assert (await gateway.client.get("/readyz")).status_code == 200


async def test_a_tenant_sees_and_uses_only_its_models(lab, engine):
    models = {"sim": {"aliases": ["mine"]}, "other": {"aliases": ["theirs"]}}
    gateway = await lab.gateway(engine, tenants=tenant(models=["sim"]), models=models)
    assert (await gateway.chat(model="mine", lora=[{"id": 0}], headers=KEY)).status_code == 200
    assert engine.seen[0].json.keys() == {"model", "messages"}
    for name in ("other", "theirs"):
        assert code(await gateway.chat(model=name, headers=KEY)) == (403, "forbidden")
    listed = (await gateway.client.get("/v1/models", headers=KEY)).json()["data"]
    assert [card["id"] for card in listed] == ["sim", "mine"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{}]}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/messages", {"messages": [{}]}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    ],
)
async def test_every_api_shares_one_bucket(lab, engine, path, body):
    gateway = await lab.gateway(engine, tenants=tenant(rate={"per_second": 0.01, "burst": 1}))
    await gateway.chat(headers=KEY)
    reply = await gateway.post(path, {"model": "sim", **body}, KEY)
    assert code(reply) == (429, "rate_limited")
    assert 60 < int(reply.headers["retry-after"]) <= 100


async def test_the_token_quota_is_charged_what_the_engine_reports(lab):
    engine = await lab.scripted(lambda e: e.reply(completion(completion_tokens=5000)))
    gateway = await lab.gateway(engine, tenants=tenant(tokens_per_minute=1000))
    assert (await gateway.chat(headers=KEY)).status_code == 200
    assert code(await gateway.chat(headers=KEY)) == (429, "rate_limited")


async def test_a_refusal_spends_nothing(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(
        engine,
        each={"max_concurrency": 1},
        tenants=tenant(rate={"per_second": 0.001, "burst": 2}, tokens_per_minute=200),
        limits={"per_user_concurrency": 1, "per_session_turns": 1, "max_input_tokens": 5000},
        lanes=[{"name": "only", "queue": 0}],
    )
    session = KEY | {"x-backstay-session": "s"}
    first = gateway.chat(user="ann", headers=KEY)
    exchange = await engine.next()
    for _ in range(10):
        assert code(await gateway.chat(user="ann", headers=session)) == (429, "user_concurrency")
        assert code(await gateway.chat(user="bob", headers=session)) == (429, "queue_full")
        assert (await gateway.chat("a " * 20_000, user="bob", headers=session)).status_code == 413
    exchange.reply()
    await first
    engine.answer = lambda exchange: exchange.reply()
    assert (await gateway.chat(user="bob", headers=session)).status_code == 200
    assert code(await gateway.chat(headers=KEY)) == (429, "rate_limited")


async def test_a_session_has_only_so_many_turns_and_a_failure_is_not_one(lab, engine):
    gateway = await lab.gateway(engine, limits={"per_session_turns": 2}, headers={"session": "X-S"})
    answer, engine.answer = engine.answer, lambda exchange: exchange.reply({}, 400)
    await gateway.chat(headers={"x-s": "one"})
    engine.answer = answer
    replies = [await gateway.chat(headers={"x-s": name}) for name in ("one", "one", "two", "one")]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 429]
    assert code(replies[-1]) == (429, "session_turns")
    assert replies[-1].headers["x-should-retry"] == "false"
    assert "retry-after" not in replies[-1].headers


async def test_observed_limits_refuse_nothing_and_say_what_they_would_have_done(lab):
    engine = await lab.scripted()
    tiny = ("max_input_tokens", "max_output_tokens", "max_batch_tokens", "global_concurrency")
    tiny += ("per_user_concurrency", "per_session_turns")
    rate = {"per_second": 0.001}
    gateway = await lab.gateway(
        engine,
        tenants=tenant(models=[], rate=rate, tokens_per_minute=1, concurrency=1, observe=True),
        limits=dict.fromkeys(tiny, 1)
        | {"per_user_rate": rate, "request_timeout": 1e-6, "observe": True},
        lanes=[
            {"name": "l", "max_input_tokens": 1, "concurrency": 1, "timeout": 1e-6, "observe": True}
        ],
    )
    replies, exchanges = [], []
    for _ in range(2):
        replies.append(
            gateway.chat(user="u", max_tokens=9, headers=KEY | {"x-backstay-session": "s"})
        )
        exchanges.append(await engine.next())
    for exchange, reply in zip(exchanges, replies, strict=True):
        assert exchange.json["max_tokens"] == 9
        exchange.reply()
        assert (await reply).status_code == 200
    expected = {*tiny, "per_user_rate", "request_timeout"}
    expected |= {f"tenant.{n}" for n in ("models", "rate", "tokens_per_minute", "concurrency")}
    expected |= {f"lane.{name}" for name in ("max_input_tokens", "concurrency", "timeout")}
    assert set(gateway.records[1].observed) == expected
    assert set((await replies[1]).headers["x-backstay-observed"].split(", ")) == expected


@pytest.mark.parametrize(
    ("asked", "sent", "header"),
    [
        ({}, {"max_tokens": 100}, "100"),
        ({"max_tokens": 7}, {"max_tokens": 7}, None),
        ({"max_tokens": 900, "min_tokens": 500}, {"max_tokens": 100, "min_tokens": 100}, "100"),
        ({"max_completion_tokens": 900}, {"max_completion_tokens": 100, "max_tokens": 100}, "100"),
        ({"max_tokens": 7, "n_predict": -1}, {"max_tokens": 7, "n_predict": 100}, "100"),
        ({"echo": False, "n_predict": 0}, {"echo": False, "n_predict": 1, "max_tokens": 1}, None),
        ({"n_predict": 7}, {"n_predict": 7, "max_tokens": 7}, None),
        ({"max_tokens": 90, "n": 4}, {"max_tokens": 25, "n": 4}, "25"),
    ],
)
async def test_output_is_capped_however_it_is_asked_for(lab, engine, asked, sent, header):
    gateway = await lab.gateway(engine, limits={"max_output_tokens": 100})
    reply = await gateway.chat(**asked)
    assert {k: v for k, v in engine.seen[0].json.items() if k not in ("model", "messages")} == sent
    assert reply.headers.get("x-backstay-max-output-tokens") == header


async def test_a_cap_that_the_gateway_adds_never_overruns_the_context(lab):
    sim = await lab.sim(engine="sglang", context_tokens=1024)
    gateway = await lab.gateway(sim, limits={"max_output_tokens": 1000})
    assert (await gateway.chat("word " * 300)).status_code == 200


async def test_a_duplicate_key_does_not_slip_past_a_limit(lab, engine):
    gateway = await lab.gateway(engine, limits={"max_output_tokens": 9, "max_input_tokens": 1000})
    long, short = b'[{"content":"%b"}]' % (b"word " * 5000), b'[{"content":"hi"}]'
    body = b'{"model":"sim","max_tokens":999,"messages":%b,"messages":%b,"max_\\u0074okens":5}'
    assert (await gateway.post(CHAT, body % (short, long))).status_code == 413
    assert (await gateway.post(CHAT, body % (long, short))).status_code == 200
    assert engine.seen[0].body == b'{"model":"sim","max_tokens":5,"messages":%b}' % short


async def test_tokens_in_flight_are_capped_but_a_large_request_runs_on_an_empty_replica(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, limits={"max_batch_tokens": 1000})
    large = gateway.chat("word " * 3000)
    exchange = await engine.next()
    small = gateway.chat()
    await gateway.queued(1)
    exchange.reply()
    (await engine.next()).reply()
    assert [(await reply).status_code for reply in (large, small)] == [200, 200]
    assert gateway.records[1].queue_s > 0


async def test_a_plain_calls_unseen_output_counts_as_in_flight(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, limits={"upload_timeout": 0.2})
    reply = gateway.chat()
    exchange = await engine.next()
    prompt_tokens = gateway.status().replicas[0].tokens_in_flight
    await until(lambda: gateway.status().replicas[0].tokens_in_flight > prompt_tokens)
    reply.cancel()
    await exchange.closed.wait()
    assert gateway.records[0].output_tokens > 0


async def test_a_lanes_deadline_covers_its_queue(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, lanes=[{"name": "l", "concurrency": 1, "timeout": 0.2}])
    replies = await asyncio.gather(*(gateway.chat() for _ in range(3)))
    assert [code(reply) for reply in replies] == [(504, "timeout")] * 3


async def test_the_lowest_priority_is_shed_and_the_highest_served_first(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(
        engine,
        tenants={name: {"keys": [name], "priority": name} for name in ("high", "normal", "low")},
        lanes=[{"name": "l", "concurrency": 1, "queue": 2}],
        priority_ageing=600,
    )
    replies = []
    for queued, name in enumerate(("low", "low", "normal")):
        replies.append(gateway.chat(name, headers={"x-api-key": name}))
        await until(lambda count=queued + 1: gateway.status().requests_in_flight == count)
    replies.append(gateway.chat("high", headers={"x-api-key": "high"}))
    assert code(await replies.pop(1)) == (503, "overloaded")
    for _ in replies:
        (await engine.next()).reply()
    await asyncio.gather(*replies)
    assert [e.json["messages"][0]["content"] for e in engine.seen] == ["low", "high", "normal"]


async def test_drill_a_pasted_manual_gets_413_and_reaches_no_engine(lab):
    sims = [await lab.sim(), await lab.sim()]
    gateway = await lab.gateway(*sims, **ISOLATION)
    for manual in ("word " * 120_000, "手" * 120_000, "x" * 480_000):
        reply = await gateway.chat(manual)
        assert code(reply) == (413, "input_too_long")
        assert "maximum context length is 8192 tokens" in reply.text
        assert "exceeds the context window" in reply.text
    assert [(sim.stats().requests, sim.stats().tokenize_calls) for sim in sims] == [(0, 0)] * 2


async def test_drill_no_short_request_waits_behind_a_flood_of_long_ones(lab):
    engines = [await lab.scripted(lambda e: len(e.body) < 1000 and e.reply()) for _ in range(2)]
    gateway = await lab.gateway(*engines, each={"max_concurrency": 2}, **ISOLATION)
    flood = [gateway.chat("word " * 7000) for _ in range(40)]
    await gateway.queued(38)
    for _ in range(10):
        replies = await asyncio.gather(gateway.chat(), gateway.chat())
        assert [reply.status_code for reply in replies] == [200, 200]
    assert {(record.lane, record.queue_s) for record in gateway.records} == {("short", 0)}
    for reply in flood:
        reply.cancel()


async def test_drill_of_one_users_twenty_requests_four_run(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, **ISOLATION)
    replies = [gateway.chat(headers={"x-backstay-user": "ann"}) for _ in range(20)]
    await until(lambda: sum(reply.done() for reply in replies) == 16 and len(engine.seen) == 4)
    assert {code(r.result()) for r in replies if r.done()} == {(429, "user_concurrency")}
    for exchange in engine.seen:
        exchange.reply()
    assert [reply.status_code for reply in await asyncio.gather(*replies)].count(200) == 4


async def test_a_second_user_takes_the_first_slot_that_a_flood_frees(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, each={"max_concurrency": 16})
    flood = [gateway.chat(user="greedy") for _ in range(96)]
    running = [await engine.next() for _ in range(16)]
    for _ in range(3):
        await gateway.queued(80)
        polite = gateway.chat(user="polite")
        await gateway.queued(81)
        running.pop(0).reply()
        exchange = await engine.next()
        assert exchange.json["user"] == "polite"
        exchange.reply()
        await polite
        running.append(await engine.next())
        flood.append(gateway.chat(user="greedy"))
    for reply in flood:
        reply.cancel()


async def test_a_lane_with_a_pool_keeps_to_it(lab):
    quick, bulk = await lab.sim(), await lab.sim()
    lanes = [{"name": "short", "max_input_tokens": 100}, {"name": "long", "pool": "bulk"}]
    gateway = await lab.gateway(quick, {"url": bulk.url, "pool": "bulk"}, lanes=lanes)
    for text, expected in [("Hi", "a"), ("word " * 500, "b")] * 3:
        assert (await gateway.chat(text)).headers["x-backstay-replica"] == expected
