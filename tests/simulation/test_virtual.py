"""The virtual lab does to a gateway what the real faults do."""

import asyncio
import time

import pytest

from backstay.gateway import traffic
from tests.support.gateway import text_of
from tests.support.virtual import run


def test_an_answer_takes_the_engines_time_on_the_virtual_clock():
    async def scenario(lab):
        gateway = await lab.gateway(await lab.sim(token_gap_s=2, answer_tokens=10))
        return await gateway.chat(stream=True, max_tokens=5)

    reply = run(scenario)
    assert (reply.status_code, reply.ending) == (200, "whole")
    assert reply.first_token_s == pytest.approx(2, abs=0.1)
    assert reply.duration_s == pytest.approx(10, abs=0.1)
    assert traffic.monotonic is time.monotonic


@pytest.mark.parametrize(
    ("fault", "verdict"), [("kill", "broken"), ("freeze", "stalled"), ("black_hole", "stalled")]
)
def test_a_stream_outlives_its_replica_which_then_serves_again(fault, verdict):
    async def scenario(lab):
        sims = {"a": await lab.sim(), "b": await lab.sim()}
        gateway = await lab.gateway(*sims.values())
        whole = text_of(await gateway.chat(stream=True, temperature=0))
        reply = gateway.chat(stream=True, temperature=0)
        await lab.until(lambda: reply.first_token_s)
        name = reply.headers["x-backstay-replica"]
        sim = sims[name]
        await sim.kill() if fault == "kill" else getattr(sim, fault)()
        assert text_of(await reply) == whole
        assert gateway.verdicts()[0] == (name, verdict)
        sim.thaw()
        sim.reconnect()
        await sim.start()
        await asyncio.sleep(60)
        replies = [await reply for reply in [gateway.chat() for _ in range(4)]]
        assert {reply.headers["x-backstay-replica"] for reply in replies} == {"a", "b"}

    run(scenario)


def test_a_caller_who_hangs_up_frees_the_engine():
    async def scenario(lab):
        gateway = await lab.gateway(sim := await lab.sim())
        reply = gateway.chat(stream=True)
        await lab.until(lambda: reply.first_token_s)
        reply.cancel()
        await asyncio.sleep(0.01)
        assert (sim.stats().cancelled, gateway.records[0].outcome) == (1, "cancelled")

    run(scenario)


def test_deadlines_and_records_keep_the_virtual_time():
    async def scenario(lab):
        gateway = await lab.gateway(await lab.sim(token_gap_s=2), limits={"request_timeout": 30})
        reply = await gateway.chat(stream=True)
        return reply.duration_s, gateway.records[0].duration_s, gateway.records[0].first_token_s

    assert run(scenario) == pytest.approx((30, 30, 2), abs=0.1)
