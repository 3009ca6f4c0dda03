import asyncio
import random

import httpx
import openai
import pytest

from backstay.records.problem import Problem
from backstay.sim.settings import ENGINES
from tests.sim.calls import ASK, events_of, finishes_of, pieces_of, running, until


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
async def sim(engine):
    async with running(engine=engine) as sim:
        yield sim
        stats = sim.stats()
        assert (stats.running, stats.waiting, stats.kv_tokens_used) == (0, 0, 0)


async def test_a_counted_error_strikes_that_many_requests(sim):
    sim.set_fault("error", status=502, count=2)
    assert [(await sim.post()).status_code for _ in range(3)] == [502, 502, 200]


async def test_a_rate_is_drawn_once_for_each_answer():
    random.seed(5)
    async with running(answer_tokens=10) as sim:
        sim.set_fault("cut", rate=0.3)
        cut = sum([not finishes_of(await sim.events()) for _ in range(100)])
    assert 10 < cut < 55


async def test_queue_full_refuses_an_idle_engine(sim):
    sim.set_fault("queue_full")
    assert (await sim.post()).status_code == 503


async def test_a_reset_comes_after_its_tokens(sim):
    sim.set_fault("reset", after_tokens=5)
    reader, writer = await sim.send_raw(stream=True)
    with pytest.raises(ConnectionResetError):
        await reader.read()
    writer.close()
    assert sim.stats().generated_tokens == 5


@pytest.mark.parametrize("done", [False, True])
async def test_a_cut_ends_cleanly_with_no_finish_reason(sim, done):
    sim.set_fault("cut", after_tokens=5, done=done)
    events = await sim.events()
    assert (len(pieces_of(events)), finishes_of(events), events[-1] == "[DONE]") == (5, [], done)
    assert (await sim.chat())["choices"][0]["finish_reason"] is None


async def test_an_abort_is_a_finish_reason_except_on_llamacpp(sim, engine):
    sim.set_fault("abort")
    events = await sim.events()
    expected = ([], False) if engine == "llamacpp" else (["abort"], True)
    assert (finishes_of(events), events[-1] == "[DONE]") == expected


async def test_a_stream_error_raises_in_the_client(sim, engine):
    sim.set_fault("stream_error")
    assert ((await sim.events())[-1] == "[DONE]") is (engine != "llamacpp")
    stream = await sim.openai.chat.completions.create(model="sim", messages=ASK, stream=True)
    with pytest.raises(openai.APIError, match="mid-answer"):
        [chunk async for chunk in stream]
    assert (await sim.post()).status_code == 500


@pytest.mark.parametrize("fault", ["cut", "abort", "stream_error"])
@pytest.mark.parametrize("after_tokens", [0, 3])
async def test_no_other_api_calls_a_broken_answer_whole(sim, fault, after_tokens):
    sim.set_fault(fault, after_tokens=after_tokens)
    body = {"input": "hi", "messages": ASK, "max_tokens": 99, "stream": True}
    assert "end_turn" not in (await sim.http.post("/v1/messages", json=body)).text
    events = events_of(await sim.http.post("/v1/responses", json=body))
    assert events[-1].get("response", {}).get("status") != "completed"
    embedded = await sim.http.post("/v1/embeddings", json=body)
    assert embedded.status_code == (200 if after_tokens else 500)


async def test_a_fault_strikes_an_answer_already_under_way(engine):
    async with running(engine=engine, token_gap_s=0.002) as sim:
        stream = await sim.open_stream()
        await until(lambda: sim.stats().generated_tokens > 5)
        sim.set_fault("stream_error")
        assert b'"error"' in await stream.aread()


async def test_a_hang_answers_nothing_until_it_is_cleared(sim):
    sim.set_fault("hang")
    calls = [asyncio.create_task(call) for call in (sim.http.get("/v1/models"), sim.post())]
    await until(lambda: sim.stats().requests == 1)
    assert not (await asyncio.wait(calls, timeout=0.05))[0]
    assert (await sim.http.post("/sim/fault", json={"fault": "none"})).is_success
    assert [(await call).status_code for call in calls] == [200, 200]


async def test_a_livelock_passes_its_checks_and_makes_no_token(sim):
    sim.set_fault("livelock")
    call = asyncio.create_task(sim.text())
    await until(lambda: sim.stats().running == 1)
    assert (await sim.http.get("/health")).is_success
    assert (await sim.http.get("/metrics")).is_success
    assert sim.stats().generated_tokens == 0
    sim.server.clear_fault()
    assert await call


@pytest.mark.parametrize(
    ("fault", "options"), [("slow", {"factor": 10_000}), ("slow_first_token", {"delay_s": 600})]
)
async def test_a_slowed_answer_is_overtaken_by_a_healthy_replica(fault, options):
    async with running(token_gap_s=0.01) as slow, running(token_gap_s=0.01) as healthy:
        slow.set_fault(fault, **options)
        _, writer = await slow.send_raw()
        await healthy.text(max_tokens=5)
        await until(lambda: slow.stats().running == 1)
        assert slow.stats().generated_tokens == 0
        writer.close()


async def test_a_delayed_first_token_does_come(sim):
    sim.set_fault("slow_first_token", delay_s=0.01)
    assert await sim.text()


async def test_a_wrong_replica_is_fluent_steady_and_different(sim):
    right = (await sim.chat(logprobs=True))["choices"][0]
    sim.set_fault("wrong")
    wrong = (await sim.chat(logprobs=True))["choices"][0]
    assert wrong["message"]["content"] == await sim.text() != right["message"]["content"]
    assert wrong["logprobs"]["content"][0]["logprob"] != right["logprobs"]["content"][0]["logprob"]
    assert len(set(wrong["message"]["content"].split())) > 20
    assert wrong["finish_reason"] == "stop"


async def test_garbage_repeats_itself_with_null_logprobs(sim):
    sim.set_fault("garbage")
    choice = (await sim.chat(logprobs=True, max_tokens=20))["choices"][0]
    assert choice["message"]["content"] == "!" * 20
    assert {entry["logprob"] for entry in choice["logprobs"]["content"]} == {None}


async def test_a_loading_engine_serves_nothing_but_can_be_told_to_finish(sim, engine):
    sim.set_fault("loading")
    if engine == "vllm":
        with pytest.raises(httpx.TransportError):
            await sim.http.get("/health")
    else:
        assert (await sim.http.get("/health")).status_code == (await sim.post()).status_code == 503
    await sim.http.post("/sim/fault", json={"fault": "none"})
    assert await sim.text()


async def test_only_a_matching_request_crashes_the_engine(sim):
    sim.set_fault("crash", match="poison")
    assert await sim.text()
    with pytest.raises(httpx.TransportError):
        await sim.post(user="poison")
    with pytest.raises(httpx.ConnectError):
        await sim.post()


@pytest.mark.parametrize(
    ("name", "options", "mend"),
    [
        ("melt", {}, "choose none, error"),
        ("slow", {"rate": 1}, "it takes factor"),
        ("error", {"rate": 2}, "<= 1"),
    ],
)
async def test_a_bad_fault_is_refused_with_its_mend(name, options, mend):
    async with running() as sim:
        with pytest.raises(Problem, match=mend):
            sim.set_fault(name, **options)
        reply = await sim.http.post("/sim/fault", json={"fault": name, **options})
    assert (reply.status_code, mend in reply.json()["error"]) == (400, True)
