import asyncio

import pytest

from tests.support import judge
from tests.support.gateway import CHAT, until
from tests.support.scripted import DONE, delta

QUICK = {"stall_timeout": 0.4}


def exclusions(gateway):
    return [set(replica.exclusions) for replica in gateway.status().replicas]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize("fault", ["livelock", "hang"])
async def test_streams_leave_a_replica_that_stalls_and_it_comes_back_when_it_works(
    lab, engine, fault
):
    sims = [await lab.sim(engine=engine, token_gap_s=0.01, answer_tokens=100) for _ in "ab"]
    gateway = await lab.gateway(*sims, failover=QUICK)
    body = judge.request("text")
    reply = gateway.post(CHAT, body)
    await until(lambda: sims[0].stats().generated_tokens > 5)
    sims[0].set_fault(fault)
    assert judge.is_whole("text", body, judge.hear((await reply).text), sims[0].settings)
    assert gateway.verdicts() == [("a", "stalled"), ("b", "ok")]
    assert exclusions(gateway) == [{"stall"}, set()]
    sims[0].clear_fault()
    await until(lambda: exclusions(gateway) == [set(), set()])


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
async def test_plain_calls_leave_a_livelock_that_passes_its_health_check(lab, engine):
    sims = [await lab.sim(engine=engine) for _ in "ab"]
    gateway = await lab.gateway(*sims, failover=QUICK)
    for _ in sims:
        await gateway.chat()
    sims[0].set_fault("livelock")
    assert (await gateway.chat()).headers["x-backstay-replica"] == "b"
    assert gateway.verdicts() == [("a", "stalled"), ("b", "ok")]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
async def test_a_long_plain_call_that_fills_its_replica_is_left_alone(lab, engine):
    sims = [await lab.sim(engine=engine, slots=1, token_gap_s=0.02) for _ in "ab"]
    gateway = await lab.gateway(*sims, failover={"stall_timeout": 1})
    for _ in sims:
        await gateway.chat(max_tokens=1)
    await gateway.chat(max_tokens=120, ignore_eos=True)
    assert gateway.verdicts() == [("a", "ok")]


async def test_a_long_prefill_that_silences_its_neighbours_is_left_alone(lab):
    slow = {"prefill_tokens_per_s": 2000, "prefill_chunk_tokens": 10**6, "token_gap_s": 0.01}
    busy, idle = await lab.sim(**slow), await lab.sim()
    await idle.kill()
    gateway = await lab.gateway(busy, idle, failover=QUICK)
    neighbour = gateway.chat(stream=True, max_tokens=60, ignore_eos=True)
    await until(lambda: busy.stats().generated_tokens > 5)
    long = gateway.chat("word " * 4000, stream=True)
    await until(lambda: busy.stats().requests == 2)
    await idle.start()
    await asyncio.gather(neighbour, long)
    assert gateway.verdicts(0) == gateway.verdicts(1) == [("a", "ok")]


async def test_a_first_request_may_compile_for_as_long_as_it_needs(lab):
    sims = [await lab.sim() for _ in "ab"]
    gateway = await lab.gateway(*sims, failover=QUICK)
    sims[0].set_fault("livelock")
    reply = gateway.chat(stream=True)
    await asyncio.sleep(1.5)
    sims[0].clear_fault()
    await reply
    assert gateway.verdicts() == [("a", "ok")]


async def test_one_silent_stream_on_a_replica_that_answers_others_is_left_alone(lab):
    thinking = []
    engine = await lab.scripted(lambda e: thinking.append(e) if e.json.get("stream") else e.reply())
    gateway = await lab.gateway(engine, await lab.scripted(), failover={"stall_timeout": 1})
    reply = gateway.chat(stream=True)
    (await until(lambda: thinking))[0].begin(delta("Hmm"))
    await until(lambda: len(engine.seen) >= 4)  # three probes, and so more than the timeout
    thinking[0].end(delta(" yes", "stop"), DONE)
    await reply
    assert gateway.verdicts() == [("a", "ok")]


async def test_the_last_replica_keeps_its_requests(lab):
    sim = await lab.sim(token_gap_s=0.01, answer_tokens=50)
    gateway = await lab.gateway(sim, failover=QUICK)
    reply = gateway.chat(stream=True)
    await until(lambda: sim.stats().generated_tokens > 5)
    sim.set_fault("livelock")
    await asyncio.sleep(1.5)
    assert gateway.status().ready
    sim.clear_fault()
    await reply
    assert gateway.verdicts() == [("a", "ok")]


async def test_a_request_with_no_token_yet_moves_when_its_replica_is_judged_dead(lab):
    dying, sound = await lab.scripted(), await lab.scripted(lambda exchange: exchange.reply())
    gateway = await lab.gateway(dying, sound)
    reply = gateway.chat()
    await dying.next()
    dying.failing_polls = 1000
    assert (await reply).status_code == 200
    assert gateway.verdicts() == [("a", "moved"), ("b", "ok")]


async def test_a_request_with_nowhere_to_go_does_not_keep_the_others_on_a_stalled_replica(lab):
    slow = {"token_gap_s": 0.01, "answer_tokens": 100}
    stalling, sound = await lab.sim(adapters=("sql",), **slow), await lab.sim(**slow)
    gateway = await lab.gateway(stalling, sound, failover=QUICK)
    movable = gateway.chat(stream=True)
    await until(lambda: stalling.stats().generated_tokens > 3)
    bound = gateway.chat(model="sql", stream=True)
    await until(lambda: stalling.stats().running == 2)
    stalling.set_fault("livelock")
    await movable
    stalling.clear_fault()
    await bound
    assert [record.outcome for record in gateway.records] == ["good", "good"]
