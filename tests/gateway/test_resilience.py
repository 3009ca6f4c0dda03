import asyncio

import pytest

from tests.support.gateway import code, events, text_of, until
from tests.support.scripted import DONE, completion, delta, event

ONE_ATTEMPT = {"attempts": 1}


def well(exchange):
    if exchange.json.get("stream"):
        exchange.stream(delta(role="assistant"), delta("hello"), delta(finish="stop"), DONE)
    else:
        exchange.reply()


def badly(exchange):
    exchange.reply({"error": {"message": "CUDA error"}}, 500)


def breakers(gateway):
    return [replica.breaker for replica in gateway.status().replicas]


BEFORE_THE_FIRST_TOKEN = {
    "500": badly,
    "503": lambda e: e.reply(b"busy", 503, "text/plain"),
    "429": lambda e: e.reply({}, 429),
    "404": lambda e: e.reply({}, 404),
    "reset": lambda e: e.reset(),
    "not HTTP": lambda e: e.writer.write(b"SSH-2.0\r\n"),
    "an empty stream": lambda e: e.stream(DONE),
    "a role and a ping, then nothing": lambda e: e.stream(delta(role="assistant"), b": ping\n\n"),
    "an error event": lambda e: e.stream(event({"error": {"message": "x", "code": 500}}), DONE),
    "a plain abort": lambda e: e.reply(completion(finish="abort")),
    "no finish reason": lambda e: e.reply(completion(finish=None)),
    "a 200 that is not JSON": lambda e: e.reply(b"<html>"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("failure", BEFORE_THE_FIRST_TOKEN)
async def test_a_failure_before_the_first_token_is_hidden_by_another_replica(lab, failure, stream):
    broken, sound = await lab.scripted(BEFORE_THE_FIRST_TOKEN[failure]), await lab.scripted(well)
    gateway = await lab.gateway(broken, sound)
    reply = await gateway.chat(stream=stream)
    assert reply.headers["x-backstay-replica"] == "b"
    if stream:
        assert (text_of(reply), reply.text.count("assistant")) == ("hello", 1)
    assert [replica for replica, _ in gateway.verdicts()] == ["a", "b"]
    assert gateway.records[0].outcome == "good"


AFTER_THE_FIRST_TOKEN = {
    "a clean end": lambda e: e.end(),
    "[DONE] with no finish reason": lambda e: e.end(DONE),
    "abort": lambda e: e.end(delta(finish="abort"), DONE),
    "an error event": lambda e: e.end(event({"error": {"message": "x", "code": 500}}), DONE),
    "a flat error": lambda e: e.end(event({"object": "error", "message": "x"}), DONE),
    "an error line": lambda e: e.end(b'error: {"message":"x"}\n\n'),
    "half an event": lambda e: e.end(delta("lost", "stop")[:-9]),
    "one of two choices unfinished": lambda e: e.end(delta("", "stop", index=1), DONE),
    "reset": lambda e: e.reset(),
}


@pytest.mark.parametrize("failure", AFTER_THE_FIRST_TOKEN)
async def test_a_broken_stream_ends_in_one_error_event_and_never_looks_complete(lab, failure):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, retry=ONE_ATTEMPT)
    reply = gateway.chat(stream=True)
    exchange = await engine.next()
    before = gateway.status().replicas[0].tokens_in_flight
    exchange.begin(delta("one"))
    await until(lambda: gateway.status().replicas[0].tokens_in_flight > before)
    AFTER_THE_FIRST_TOKEN[failure](exchange)
    *sent, last = events(await reply)
    assert last["error"]["code"] == "upstream_failed"
    assert not any(c["finish_reason"] for chunk in sent for c in chunk["choices"] if not c["index"])
    assert (text_of(await reply), gateway.records[0].outcome) == ("one", "bad")


async def test_nothing_comes_twice_when_a_stream_breaks_after_its_first_event(lab):
    first, second = await lab.scripted(), await lab.scripted(well)
    gateway = await lab.gateway(first, second)
    reply = gateway.chat(stream=True)
    exchange = await first.next()
    before = gateway.status().replicas[0].tokens_in_flight
    exchange.begin(delta(role="assistant"), delta("hello"))
    await until(lambda: gateway.status().replicas[0].tokens_in_flight > before)
    exchange.reset()
    assert (text_of(await reply), (await reply).text.count("assistant")) == ("hello", 1)
    assert gateway.records[0].outcome == "good"


async def test_a_stream_that_finished_is_good_without_its_done(lab):
    def answer(exchange):
        exchange.begin(delta("all", "length"))
        exchange.writer.close()

    gateway = await lab.gateway(await lab.scripted(answer))
    assert events(await gateway.chat(stream=True))[-1] == "[DONE]"
    assert gateway.records[0].outcome == "good"


async def test_attempts_are_bounded_and_the_error_says_what_happened(lab):
    engines = [await lab.scripted(badly) for _ in range(4)]
    gateway = await lab.gateway(*engines)
    reply = await gateway.chat()
    assert code(reply) == (502, "upstream_failed")
    assert "3 attempt" in reply.text and "CUDA error" in reply.text
    assert sorted(len(engine.seen) for engine in engines) == [0, 1, 1, 1]


async def test_retries_stop_when_their_budget_is_spent(lab):
    engines = [await lab.scripted(badly) for _ in range(3)]
    gateway = await lab.gateway(
        *engines, retry={"budget": 0.1, "min_per_second": 0}, breaker={"threshold": 1000}
    )
    for _ in range(100):
        await gateway.chat()
    retries = sum(len(engine.seen) for engine in engines) - 100
    assert 10 < retries <= 20  # ten saved up, and one for each ten requests


async def test_leaving_a_dead_replica_needs_no_budget(lab):
    dead, sound = await lab.sim(), await lab.sim()
    gateway = await lab.gateway(dead, sound, retry={"budget": 0, "min_per_second": 0})
    dead.set_fault("livelock")
    replies = [gateway.chat() for _ in range(12)]
    await until(lambda: dead.stats().requests >= 3)
    await dead.kill()
    assert {reply.status_code for reply in await asyncio.gather(*replies)} == {200}


async def test_an_engines_own_4xx_passes_through_and_blames_nobody(lab):
    error = b'{"object":"error","message":"too long","code":400}'
    engines = [await lab.scripted(lambda e: e.reply(error, 400)) for _ in range(2)]
    gateway = await lab.gateway(*engines, breaker={"threshold": 1})
    for _ in range(6):
        reply = await gateway.chat(stream=True)
        assert (reply.status_code, reply.content) == (400, error)
    assert sum(len(engine.seen) for engine in engines) == 6
    assert breakers(gateway) == ["closed", "closed"]
    assert gateway.records[0].outcome == "malformed"


async def test_a_refusal_inside_a_stream_that_has_not_begun_keeps_its_status(lab):
    error = event({"error": {"message": "too long", "code": 400}})
    gateway = await lab.gateway(await lab.scripted(lambda e: e.stream(error, DONE)))
    reply = await gateway.chat(stream=True)
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "too long")


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
async def test_a_full_queue_in_the_engine_opens_no_breaker(lab, engine):
    sims = [await lab.sim(engine=engine) for _ in range(2)]
    gateway = await lab.gateway(*sims, breaker={"threshold": 1})
    for sim in sims:
        sim.set_fault("queue_full")
    for _ in range(4):
        reply = await gateway.chat()
        assert reply.status_code in (429, 503) and "retry-after" in reply.headers
    assert breakers(gateway) == ["closed", "closed"]


async def test_a_wrong_replica_key_is_not_shown_as_the_callers_fault(lab):
    gateway = await lab.gateway(await lab.scripted(lambda e: e.reply({"error": "bad k-123"}, 401)))
    reply = await gateway.chat()
    assert code(reply) == (502, "upstream_failed")
    assert "k-123" not in reply.text


async def test_a_request_answered_elsewhere_is_good_and_still_one_failure(lab):
    broken, sound = await lab.scripted(badly), await lab.scripted(well)
    gateway = await lab.gateway(broken, sound, breaker={"threshold": 2, "cooldown": 60})
    for _ in range(10):
        assert (await gateway.chat()).status_code == 200
    assert (len(broken.seen), breakers(gateway)) == (2, ["open", "closed"])


async def test_many_attempts_on_one_replica_are_one_failure(lab):
    engine = await lab.scripted(badly)
    gateway = await lab.gateway(engine, breaker={"threshold": 2, "cooldown": 60})
    await gateway.chat()
    assert (len(engine.seen), breakers(gateway)) == (3, ["closed"])
    await gateway.chat()
    reply = await gateway.chat()
    assert code(reply) == (503, "unavailable") and "retry-after" in reply.headers
    assert len(engine.seen) == 6


async def test_failing_and_then_succeeding_on_the_same_replica_is_no_failure(lab):
    engine = await lab.scripted(lambda e: (badly if len(engine.seen) % 2 else well)(e))
    gateway = await lab.gateway(engine, breaker={"threshold": 1})
    assert (await gateway.chat()).status_code == 200
    assert gateway.verdicts() == [("a", "failed"), ("a", "ok")]
    assert breakers(gateway) == ["closed"]


async def test_one_probe_runs_at_a_time_and_a_cancelled_one_frees_its_place(lab):
    engine = await lab.scripted(lambda exchange: exchange.reset())
    gateway = await lab.gateway(engine, breaker={"threshold": 1, "cooldown": 0.05})
    await gateway.chat()
    engine.answer = None
    await asyncio.sleep(0.06)  # the cool-down
    probe = gateway.chat()
    exchange = await engine.next()
    assert code(await gateway.chat()) == (503, "unavailable")
    probe.cancel()
    await exchange.closed.wait()
    probe = gateway.chat()
    (await engine.next()).reply()
    assert ((await probe).status_code, breakers(gateway)) == (200, ["closed"])


async def test_requests_that_make_engines_answer_500_shut_out_only_their_sender(lab):
    engines = [await lab.scripted(lambda e: (badly if b"odd" in e.body else well)(e)) for _ in "ab"]
    gateway = await lab.gateway(*engines, breaker={"threshold": 2, "cooldown": 60})
    for _ in range(5):
        last = await gateway.chat("odd", user="ann")
    assert code(last) == (503, "unavailable")
    assert (await gateway.client.get("/readyz")).status_code == 200
    assert (await gateway.chat(user="bob")).status_code == 200


async def test_a_pooled_connection_that_the_engine_was_closing_costs_nothing(lab):
    used = set()

    def once_for_each_connection(exchange):
        (exchange.reset if exchange.writer in used else exchange.reply)()
        used.add(exchange.writer)

    engine = await lab.scripted(once_for_each_connection)
    gateway = await lab.gateway(
        engine, retry=ONE_ATTEMPT, breaker={"threshold": 1}, poll_interval=60
    )
    assert [(await gateway.chat()).status_code for _ in range(5)] == [200] * 5
    assert len(engine.seen) > 5
    assert gateway.verdicts() == [("a", "ok")]


async def test_timeouts_free_the_key_and_do_not_blame_a_busy_replica(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(
        engine,
        tenants={"t": {"keys": ["k"], "concurrency": 2}},
        limits={"request_timeout": 0.2},
        breaker={"threshold": 1},
    )
    for _ in range(2):
        replies = [gateway.chat(headers={"x-api-key": "k"}) for _ in range(2)]
        assert [code(await reply) for reply in replies] == [(504, "timeout")] * 2
    await until(lambda: all(exchange.closed.is_set() for exchange in engine.seen))
    assert (len(engine.seen), breakers(gateway)) == (4, ["closed"])


async def test_a_livelock_behind_a_passing_health_check_ends_at_the_deadline(lab):
    sim = await lab.sim(token_gap_s=0.01, answer_tokens=5000)
    gateway = await lab.gateway(sim, limits={"request_timeout": 2.2})
    reply = gateway.chat(stream=True)
    await until(lambda: gateway.status().replicas[0].tokens_in_flight > 40)
    sim.set_fault("livelock")
    assert events(await reply)[-1]["error"]["code"] == "timeout"


async def test_waiting_requests_are_told_when_the_last_replica_is_lost(lab):
    sim = await lab.sim()
    sim.set_fault("livelock")
    gateway = await lab.gateway(sim, each={"max_concurrency": 1})
    replies = [gateway.chat() for _ in range(8)]
    await gateway.queued(7)
    await sim.kill()
    assert {reply.status_code for reply in await asyncio.gather(*replies)} <= {502, 503}


async def test_a_stream_cut_before_one_of_its_choices_began_is_not_complete(lab):
    engine = await lab.scripted(lambda exchange: exchange.stream(delta("a", "stop")))
    gateway = await lab.gateway(engine, retry=ONE_ATTEMPT)
    assert "upstream_failed" in (await gateway.chat(stream=True, n=2)).text


@pytest.mark.parametrize("odd", [lambda e: e.reply([{}, {}]), lambda e: e.stream(DONE)])
async def test_requests_that_get_odd_answers_shut_out_no_other_tenant(lab, odd):
    engine = await lab.scripted(lambda e: (odd if b"odd" in e.body else well)(e))
    tenants = {name: {"keys": [name]} for name in "tu"}
    gateway = await lab.gateway(engine, tenants=tenants, breaker={"threshold": 1, "cooldown": 60})
    assert (await gateway.chat("odd", headers={"x-api-key": "t"})).status_code == 502
    assert (await gateway.chat(headers={"x-api-key": "u"})).status_code == 200


async def test_vectors_as_bytes_are_a_good_answer(lab):
    engine = await lab.scripted(lambda e: e.reply(b"\x00\xff", kind="application/octet-stream"))
    gateway = await lab.gateway(engine)
    assert (await gateway.post("/v1/embeddings", {"input": "a"})).content == b"\x00\xff"
