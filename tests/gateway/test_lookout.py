import asyncio

import pytest

from backstay.gateway import canaries as sending
from backstay.policy.canary_watch import PROMPTED_AT_ONCE
from backstay.sim.language import Writer
from tests.support.gateway import text_of, until
from tests.support.scripted import DONE, delta

SELDOM = {"interval": "1h"}


@pytest.fixture(autouse=True)
def look_at_every_tick(monkeypatch):
    monkeypatch.setattr(sending, "EVERY_S", 0)
    monkeypatch.setattr(sending, "_TICK_S", 0.02)


def canary(gateway):
    return gateway.status().replicas[0].canary


async def watched(lab, **settings):
    sim = await lab.sim(**settings)
    gateway = await lab.gateway(sim, canary=SELDOM)
    await until(lambda: canary(gateway).state == "good")
    return gateway, sim


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 40},
        {"min_tokens": 40, "stream": True},
        {"min_tokens": 100_000, "stream": True},
        {"max_tokens": 3, "logprobs": True},
        {"min_tokens": 20, "max_tokens": 20, "logprobs": True, "stream": True},
    ],
    ids=["plain", "short stream", "endless stream", "plain nulls", "streamed nulls"],
)
async def test_garbage_in_live_answers_brings_the_canary_forward(lab, fields, caplog):
    gateway, sim = await watched(lab, token_gap_s=0.003)
    sim.set_fault("garbage")

    async def call():
        while True:
            await gateway.chat(**fields)

    calling = asyncio.create_task(call())
    await until(lambda: canary(gateway).quarantines)
    calling.cancel()
    assert canary(gateway).prompted and "!!!" not in caplog.text


async def test_healthy_answers_prompt_nothing_and_are_relayed_whole(lab):
    gateway, _ = await watched(lab, answer_tokens=300)
    plain, streamed = await asyncio.gather(
        gateway.chat(temperature=0), gateway.chat(temperature=0, stream=True, logprobs=True)
    )
    assert text_of(streamed) == plain.json()["choices"][0]["message"]["content"]
    assert (canary(gateway).odd_answers, canary(gateway).answered) == (0, 1)


async def test_a_caller_who_asks_for_repetition_removes_nothing_and_soon_prompts_nothing(
    lab, monkeypatch
):
    gateway, _ = await watched(lab)
    monkeypatch.setattr("backstay.policy.canary_watch._ASKED_GAP_S", 0)
    real = Writer.next

    def obedient(writer, fault="", drift=0):
        return real(writer, "garbage" if writer._style.min_tokens == 40 else fault, drift)

    monkeypatch.setattr(Writer, "next", obedient)
    async with asyncio.timeout(30):
        while canary(gateway).odd_answers < 20:
            assert (await gateway.chat(min_tokens=40)).status_code == 200
    assert (canary(gateway).prompted, canary(gateway).state) == (PROMPTED_AT_ONCE, "good")
    assert 1 < canary(gateway).answered <= 1 + PROMPTED_AT_ONCE


async def test_one_long_repeating_stream_counts_once(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, canary=SELDOM)
    reply = gateway.chat(stream=True)
    exchange = await engine.next()
    exchange.begin(*[delta("ha ")] * 20)
    await until(lambda: canary(gateway).odd_answers)
    await until(lambda polls=engine.polls: engine.polls > polls + 2)
    exchange.end(delta("ha ", "stop"), DONE)
    assert (text_of(await reply), canary(gateway).odd_answers) == ("ha " * 21, 1)
