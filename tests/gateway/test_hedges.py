"""Hedging, on the virtual clock."""

import asyncio

import pytest

from backstay.sim.settings import SimSettings
from tests.support import judge
from tests.support.gateway import code
from tests.support.tails import percentile, with_late_first_tokens
from tests.support.virtual import run

SETTINGS = {"answer_tokens": 6}


async def warm(lab, count=2, *, fields=(("stream", True),), **config):
    """A fleet that knows what is usual. Its next request goes to `a`, whose first token is late."""
    sims = [await lab.sim(**SETTINGS) for _ in range(count)]
    gateway = await lab.gateway(*sims, **config)
    for _ in range(60 * count):
        await gateway.chat(**dict(fields))
    gateway.records.clear()
    sims[0].set_fault("slow_first_token", delay_s=5)
    return sims, gateway


def running(gateway):
    return sum(replica.requests_in_flight for replica in gateway.status().replicas)


def test_hedging_cuts_the_rarest_waits_and_adds_few_attempts():
    waits, added = with_late_first_tokens(1, 1500, late_share=0.01)
    unhedged, _ = with_late_first_tokens(1, 600, late_share=0.01, hedges=False)
    assert percentile(waits[100:], 99.9) * 4 < percentile(unhedged, 99.9)
    assert 0 < added < 0.03


@pytest.mark.parametrize("kind", ["text", "tool call", "JSON"])
def test_the_hedge_goes_elsewhere_and_the_caller_sees_one_answer(kind):
    async def scenario(lab):
        sims, gateway = await warm(lab)
        body = judge.request(kind)
        reply = await gateway.post("/v1/chat/completions", body, {"x-backstay-session": "s"})
        assert judge.is_whole(kind, body, judge.hear(reply.text), SimSettings(**SETTINGS))
        assert reply.duration_s < 4 and reply.headers["x-backstay-replica"] == "b"
        assert gateway.verdicts() == [("a", "outrun"), ("b", "ok")]
        assert gateway.records[0].hedged and gateway.records[0].outcome == "good"
        assert sims[0].stats().running == 0  # the loser was cancelled

    run(scenario)


@pytest.mark.parametrize(("max_tokens", "is_hedged"), [(16, True), (None, False), (257, False)])
def test_a_plain_call_is_hedged_only_if_it_must_be_short(max_tokens, is_hedged):
    async def scenario(lab):
        _, gateway = await warm(lab, fields={"max_tokens": max_tokens})
        reply = await gateway.chat(max_tokens=max_tokens)
        assert reply.json()["choices"][0]["finish_reason"] == "stop"
        assert gateway.records[0].hedged == is_hedged == (reply.duration_s < 1)

    run(scenario)


def test_the_first_attempt_can_still_win():
    async def scenario(lab):
        sims, gateway = await warm(lab)
        sims[1].set_fault("slow_first_token", delay_s=9)
        await gateway.chat(stream=True)
        assert gateway.verdicts() == [("b", "outrun"), ("a", "ok")]

    run(scenario)


@pytest.mark.parametrize("dies", [0, 1])
def test_when_one_of_the_two_dies_the_other_goes_on(dies):
    async def scenario(lab):
        sims, gateway = await warm(lab)
        sims[1].set_fault("slow_first_token", delay_s=5)
        reply = gateway.chat(stream=True)
        await lab.until(lambda: running(gateway) == 2)
        await sims[dies].kill()
        assert judge.hear((await reply).text).finishes == ["stop"]
        assert gateway.verdicts() == [("ab"[dies], "broken"), ("ba"[dies], "ok")]

    run(scenario)


@pytest.mark.parametrize("leaves", [True, False])
def test_a_caller_who_leaves_or_a_deadline_ends_both(leaves):
    async def scenario(lab):
        sims, gateway = await warm(lab, limits={"request_timeout": 2})
        sims[1].set_fault("slow_first_token", delay_s=5)
        reply = gateway.chat(stream=True)
        await lab.until(lambda: running(gateway) == 2)
        if leaves:
            reply.cancel()
        else:
            assert code(await reply) == (504, "timeout")
        await asyncio.sleep(0.1)
        assert [sim.stats().running for sim in sims] == [0, 0]
        assert len(gateway.records) == 1 and len(gateway.verdicts()) == 2

    run(scenario)


def test_hedges_stay_within_their_budget_when_every_request_is_late():
    async def scenario(lab):
        sims, gateway = await warm(lab, each={"max_concurrency": 100})
        sims[1].set_fault("slow_first_token", delay_s=5)
        for reply in [gateway.chat(stream=True) for _ in range(20)]:
            await reply
        assert sum(record.hedged for record in gateway.records) == (120 + 20) * 0.05

    run(scenario)


@pytest.mark.parametrize(
    "config",
    [{"each": {"max_concurrency": 1}}, {"limits": {"global_concurrency": 2}}],
    ids=["replicas", "fleet"],
)
def test_nothing_is_hedged_with_no_room_to_spare(config):
    async def scenario(lab):
        sims, gateway = await warm(lab, **config)
        sims[1].set_fault("slow_first_token", delay_s=5)
        for reply in [gateway.chat(stream=True) for _ in range(4)]:
            await reply
        assert not any(record.hedged for record in gateway.records)

    run(scenario)


def test_a_suspect_is_never_hedged():
    async def scenario(lab):
        sims, gateway = await warm(lab, 3)
        sims[0].set_fault("crash", match="poison")
        for sim in sims[1:]:
            sim.set_fault("slow_first_token", delay_s=5)
        await gateway.chat("poison", stream=True)
        assert len(gateway.verdicts()) == 2 and gateway.records[0].duration_s > 5
        assert not gateway.records[0].hedged

    run(scenario)


def test_a_request_that_crashes_both_of_its_replicas_takes_down_no_third():
    async def scenario(lab):
        sims, gateway = await warm(lab, 4)
        for sim in sims:
            sim.set_fault("slow_first_token", delay_s=5)
        reply = gateway.chat(stream=True)
        await lab.until(lambda: running(gateway) == 2)
        await asyncio.sleep(0.1)
        for sim in [sim for sim in sims if sim.stats().running]:
            await sim.kill()
            await asyncio.sleep(0.3)
        assert code(await reply) == (422, "request_quarantined")

    run(scenario)
