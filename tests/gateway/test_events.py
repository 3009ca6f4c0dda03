"""What the gateway tells the timeline."""

import asyncio

import pytest

from backstay.gateway import events
from backstay.records.advice import Advice, Drain, Rollback
from tests.support.tails import arrivals, durations
from tests.support.virtual import run


@pytest.fixture
def told(monkeypatch):
    monkeypatch.setattr(events, "recorder", (found := []).append)
    return found


def brief(told):
    return [(event.kind, event.subject, event.level) for event in told]


def test_a_replica_that_dies_and_returns_is_two_events_and_a_sound_start_is_none(told):
    async def scenario(lab):
        sims = [await lab.sim() for _ in "ab"]
        await lab.gateway(*sims)
        await sims[0].kill()
        await lab.until(lambda: told)
        await sims[0].start()
        await asyncio.sleep(10)

    run(scenario)
    assert brief(told) == [("replica", "a", "warning"), ("replica", "a", "info")]


def test_a_lost_zone_is_one_event_in_place_of_its_replicas(told):
    async def scenario(lab):
        sims = [await lab.sim() for _ in "abc"]
        await lab.gateway(*({"url": s.url, "zone": z} for s, z in zip(sims, "xxy", strict=True)))
        for change in ("kill", "start"):
            for sim in sims[:2]:
                await getattr(sim, change)()
            await asyncio.sleep(10)

    run(scenario)
    assert brief(told) == [("outage", "x", "warning"), ("outage", "x", "info")]


@pytest.mark.parametrize(
    ("fault", "kind"), [("slow", "ejection"), ("livelock", "replica"), ("wrong", "quarantine")]
)
def test_a_replica_that_is_taken_out_and_let_back_is_told_of_both_times(told, fault, kind):
    async def scenario(lab):
        sims = [await lab.sim(answer_tokens=30) for _ in "abc"]
        canary = {"enabled": fault == "wrong", "interval": 1}
        gateway = await lab.gateway(*sims, canary=canary, hedging={"enabled": False})
        load = asyncio.create_task(arrivals(lab, gateway, 4, 25, stream=True))
        await asyncio.sleep(5)
        sims[0].set_fault(fault)
        await lab.until(lambda: told)
        sims[0].clear_fault()
        await durations(await load)
        await lab.until(lambda: told[-1].level == "info")

    run(scenario)
    assert (brief(told)[0], brief(told)[-1]) == ((kind, "a", "warning"), (kind, "a", "info"))


def test_a_request_that_crashes_engines_is_named_by_its_id_and_not_its_words(told):
    async def scenario(lab):
        sims = [await lab.sim() for _ in "abc"]
        for sim in sims:
            sim.set_fault("crash", match="POISON")
        gateway = await lab.gateway(*sims)
        await gateway.chat("POISON")
        (event,) = (event for event in told if event.kind == "quarantine")
        assert event.request_id == gateway.records[0].id and "POISON" not in repr(told)

    run(scenario)


def test_a_drain_and_a_rollback_have_the_time_at_which_they_were_asked_for(told):
    async def scenario(lab):
        gateway = await lab.gateway(await lab.sim(), await lab.sim())
        gateway.gateway.advise(Advice(1, {"a": Drain(5.0)}, {"sim": Rollback("v1", 4.0)}))
        gateway.gateway.advise(Advice(2))

    run(scenario)
    assert brief(told) == [("reload", "sim", "info"), ("drain", "a", "info")] * 2
    assert [event.time_s for event in told[:2]] == [4, 5]


def test_an_events_text_is_one_short_line_that_can_be_stored(told):
    events.record(events.event("replica", "a\n", "\x1b[2J\ud800" + "x" * 9000))
    assert told[0].subject == "a " and told[0].text.isprintable() and len(told[0].text) == 500
