import asyncio

import httpx
import pytest

from backstay.gateway import fleet
from tests.support.gateway import code, until
from tests.support.scripted import delta


def replica(gateway, index=0):
    return gateway.status().replicas[index]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
async def test_the_engine_its_models_and_its_size_are_discovered(lab, engine):
    gateway = await lab.gateway(await lab.sim(engine=engine, context_tokens=8192, slots=3))
    found = replica(gateway)
    assert (found.engine, found.state, found.load.running) == (engine, "ready", 0)
    assert [(model.name, model.context_tokens) for model in found.models] == [("sim", 8192)]
    assert found.max_batch_tokens >= 8192


async def test_a_replica_may_be_down_at_start_and_come_back_after_a_crash(lab):
    sim = await lab.sim()
    await sim.kill()
    gateway = await lab.gateway(sim)
    for _ in range(2):
        await until(lambda: replica(gateway).reason == "connection refused")
        assert (await gateway.client.get("/healthz")).status_code == 200
        assert (await gateway.client.get("/readyz")).status_code == 503
        assert code(await gateway.chat()) == (503, "unavailable")
        await sim.start()
        await until(lambda: gateway.status().ready)
        assert (await gateway.chat()).status_code == 200
        await sim.kill()


async def test_a_loading_replica_gets_no_request(lab):
    loading, sound = await lab.sim(engine="llamacpp", load_s=600), await lab.sim()
    gateway = await lab.gateway(loading, sound)
    assert {(await gateway.chat()).headers["x-backstay-replica"] for _ in range(4)} == {"b"}
    assert (replica(gateway).state, loading.stats().requests) == ("loading", 0)


async def test_a_request_goes_to_a_replica_of_its_model_by_name_or_alias(lab):
    small, large = await lab.sim(model="small"), await lab.sim(model="large")
    gateway = await lab.gateway(small, large, models={"large": {"aliases": ["gpt-4o"]}})
    for name, expected in (("small", "a"), ("large", "b"), ("gpt-4o", "b")):
        assert (await gateway.chat(model=name)).headers["x-backstay-replica"] == expected
    listed = (await gateway.client.get("/v1/models")).json()["data"]
    assert [card["id"] for card in listed] == ["small", "large", "gpt-4o"]
    assert code(await gateway.chat(model="medium")) == (404, "model_not_found")
    assert code(await gateway.chat(model=None)) == (400, "invalid_request")


async def test_a_configured_model_whose_replica_is_down_is_unavailable_and_not_unknown(lab):
    down = await lab.sim(model="large")
    await down.kill()
    gateway = await lab.gateway(await lab.sim(), {"url": down.url, "models": ["large"]})
    assert code(await gateway.chat(model="large")) == (503, "unavailable")


async def test_an_adapter_can_be_used_as_soon_as_it_is_loaded_and_until_it_is_unloaded(lab):
    plain, tuned = await lab.sim(), await lab.sim()
    gateway = await lab.gateway(plain, tuned, poll_interval=60)
    adapter = {"lora_name": "sql", "lora_path": "adapters/sql"}
    async with httpx.AsyncClient(base_url=tuned.url, trust_env=False) as operator:
        (await operator.post("/v1/load_lora_adapter", json=adapter)).raise_for_status()
        assert (await gateway.chat(model="sql")).headers["x-backstay-replica"] == "b"
        (await operator.post("/v1/unload_lora_adapter", json=adapter)).raise_for_status()
    assert (await gateway.chat(model="sql")).status_code == 404
    assert code(await gateway.chat(model="nope")) == (404, "model_not_found")
    assert [model.name for model in replica(gateway, 1).models] == ["sim"]


async def test_requests_go_where_the_fewest_tokens_are_in_flight(lab):
    first, second = await lab.scripted(), await lab.scripted()
    gateway = await lab.gateway(first, second)
    replies = [gateway.chat("word " * 3000)]
    await first.next()
    for _ in range(5):
        replies.append(gateway.chat())
        await second.next()
    for exchange in first.seen + second.seen:
        exchange.reply()
    await asyncio.gather(*replies)


async def test_a_shared_system_prompt_does_not_send_everything_to_one_replica(lab):
    sims = [await lab.sim() for _ in range(8)]
    gateway = await lab.gateway(*sims)
    system = {"role": "system", "content": "Be brief. " * 100}
    for number in range(32):
        await gateway.chat(messages=[system, {"role": "user", "content": str(number)}])
    assert [sim.stats().requests for sim in sims] == [4] * 8


async def test_a_poll_leaves_the_counts_of_requests_in_flight_alone(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine)
    reply = gateway.chat(stream=True)
    exchange = await engine.next()
    tokens, polls = replica(gateway).tokens_in_flight, engine.polls
    await until(lambda: engine.polls > polls + 7)
    assert (replica(gateway).requests_in_flight, replica(gateway).tokens_in_flight) == (1, tokens)
    exchange.stream(delta("a", "stop"))
    await reply


async def test_a_replica_too_busy_to_answer_polls_is_not_declared_dead(lab, monkeypatch):
    busy, other = await lab.scripted(), await lab.scripted(lambda e: e.reply(), models=["other"])
    gateway = await lab.gateway(busy, other)
    monkeypatch.setattr(fleet, "POLL_TIMEOUT_S", 0.1)
    first = gateway.chat()
    compiling = await busy.next()
    busy.answers_polls = False
    await until(lambda: replica(gateway).state == "silent")
    second = gateway.chat()
    (await busy.next()).reply()
    compiling.reply()
    assert [(await reply).status_code for reply in (first, second)] == [200, 200]


async def test_a_long_prompt_goes_to_the_replica_whose_context_holds_it(lab):
    short, long = await lab.sim(context_tokens=512), await lab.sim(context_tokens=4096)
    gateway = await lab.gateway(short, long)
    for _ in range(3):
        assert (await gateway.chat("word " * 600)).headers["x-backstay-replica"] == "b"


@pytest.mark.parametrize("slots", [3, 20])
async def test_capacity_is_learned_from_the_engines_queue(lab, slots):
    sim = await lab.sim(slots=slots, token_gap_s=0.02, answer_tokens=10_000)
    gateway = await lab.gateway(sim, poll_interval=1)
    replies = [gateway.chat(stream=True, ignore_eos=True, max_tokens=9000) for _ in range(60)]
    await until(lambda: replica(gateway).max_concurrency == slots == sim.stats().running)
    assert replica(gateway).capacity_source == "learned"
    assert gateway.status().lanes[0].queued > 0
    for reply in replies:
        reply.cancel()


async def test_one_odd_reply_to_a_poll_does_not_take_a_replica_out(lab, caplog):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine)
    engine.failing_polls, polls = 1, engine.polls
    await until(lambda: engine.polls > polls + 1)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    engine.failing_polls = 1000
    await until(lambda: not gateway.status().ready)
