"""Slow replicas, on the virtual clock."""

import asyncio
from itertools import pairwise

import pytest

from backstay.sim.settings import SimSettings
from tests.support import judge
from tests.support.tails import arrivals, durations, with_a_slow_replica
from tests.support.virtual import run


def ejected(gateway):
    return [r.name for r in gateway.status().replicas if "slow" in r.exclusions]


def times_of(lab, words):
    return [at_s for at_s, _, message in lab.logs if words in message]


async def fleet(lab, count=3, sim=(), **config):
    sims = [await lab.sim(**dict(sim)) for _ in range(count)]
    return sims, await lab.gateway(*sims, **config)


@pytest.mark.parametrize("stream", [True, False])
def test_p99_is_back_five_seconds_after_a_replica_slows_tenfold(stream):
    healthy_s, after_s = with_a_slow_replica(1, stream=stream, hedges=False, seconds=8)
    assert after_s < 1.5 * healthy_s


def test_without_ejection_it_is_not():
    # Hedging is off in both, since it too takes some requests off a slow replica.
    healthy_s, after_s = with_a_slow_replica(1, ejects=False, hedges=False, seconds=8)
    assert after_s > 5 * healthy_s


def test_running_streams_move_whole_but_one_that_could_be_lost_stays():
    async def scenario(lab):
        sims, gateway = await fleet(lab, sim={"answer_tokens": 200})
        sims[0].set_fault("slow", factor=20)
        asked = [(k, judge.request(k, f"Q{n}")) for k in ("text", "JSON") for n in range(3)]
        replies = [gateway.post("/v1/chat/completions", body) for _, body in asked]
        for (kind, body), reply in zip(asked, replies, strict=True):
            heard = judge.hear((await reply).text)
            assert judge.is_whole(kind, body, heard, SimSettings(answer_tokens=200))
        on_a = [
            (r.resumes, [attempt.verdict for attempt in r.attempts])
            for r in gateway.records
            if r.attempts[0].replica == "a"
        ]
        assert sorted(on_a) == [(0, ["ok"]), (1, ["moved", "ok"])]

    run(scenario)


def test_a_mended_replica_comes_back_by_probes_and_a_slow_start():
    async def scenario(lab):
        sims, gateway = await fleet(lab)
        load = asyncio.create_task(arrivals(lab, gateway, 12, 45, stream=True))
        sims[0].set_fault("slow")
        await lab.until(lambda: ejected(gateway))
        await asyncio.sleep(17)
        assert ejected(gateway) == ["a"]  # it has failed a probe
        sims[0].clear_fault()
        await lab.until(lambda: not ejected(gateway))
        limits = []
        for _ in range(12):
            limits.append(gateway.status().replicas[0].max_concurrency)
            await asyncio.sleep(1)
        assert limits[0] == 1 and max(limits[:4]) <= 4 and limits[-1] >= 8
        await durations(await load)
        assert gateway.verdicts() and len(times_of(lab, "is ejected")) == 1

    run(scenario)


def test_each_relapse_doubles_the_wait():
    async def scenario(lab):
        sims, gateway = await fleet(lab, ejection={"wait": 4, "slow_start": 1})
        load, waits = asyncio.create_task(arrivals(lab, gateway, 5, 65, stream=True)), []
        for _ in range(3):
            sims[0].set_fault("slow")
            await lab.until(lambda: ejected(gateway))
            sims[0].clear_fault()
            out_s = lab.now()
            await lab.until(lambda: not ejected(gateway))
            waits.append(lab.now() - out_s)
        await durations(await load)
        assert [round(later - wait) for wait, later in pairwise(waits)] == [4, 8]

    run(scenario)


@pytest.mark.parametrize(("count", "slow", "out"), [(3, 3, 0), (3, 2, 0), (4, 2, 2), (1, 1, 0)])
def test_when_most_replicas_slow_alike_none_is_to_blame(count, slow, out):
    async def scenario(lab):
        sims, gateway = await fleet(lab, count)
        sent = await arrivals(lab, gateway, 2 * count, 4, stream=True)
        for sim in sims[:slow]:
            sim.set_fault("slow")
        await durations(sent + await arrivals(lab, gateway, count, 10, stream=True))
        assert len(times_of(lab, "is ejected")) == out

    run(scenario)


def test_a_long_prefill_and_a_pause_are_not_slowness():
    async def scenario(lab):
        sims, gateway = await fleet(lab, sim={"prefill_tokens_per_s": 4000, "answer_tokens": 300})
        load = asyncio.create_task(arrivals(lab, gateway, 1.5, 20, stream=True))
        await asyncio.sleep(4)
        assert (await gateway.chat("word " * 30_000, stream=True, max_tokens=2)).duration_s > 7
        sims[1].freeze()
        await asyncio.sleep(1.5)
        sims[1].thaw()
        await durations(await load)
        assert not times_of(lab, "is ejected")

    run(scenario)


def test_an_ejected_replica_serves_at_once_when_its_peer_dies():
    async def scenario(lab):
        sims, gateway = await fleet(lab, 2, sim={"answer_tokens": 20})
        sims[0].set_fault("slow")
        load = asyncio.create_task(arrivals(lab, gateway, 4, 10, stream=True))
        await lab.until(
            lambda: ejected(gateway) and gateway.status().replicas[1].requests_in_flight
        )
        await sims[1].kill()
        await durations(await load)
        assert {record.outcome for record in gateway.records} == {"good"}

    run(scenario)


def test_a_slow_replica_is_lent_back_while_its_peers_stay_full():
    async def scenario(lab):
        sims, gateway = await fleet(lab, 2, each={"max_concurrency": 2}, ejection={"wait": 6})
        sims[0].set_fault("slow", factor=5)
        load = asyncio.create_task(arrivals(lab, gateway, 3, 15, stream=True))
        await lab.until(lambda: ejected(gateway))
        await lab.until(lambda: not ejected(gateway), 8)
        await lab.until(lambda: gateway.status().replicas[0].requests_in_flight == 2, 1)
        await durations(await load)

    run(scenario)


def test_a_restart_or_a_reload_that_turns_ejection_off_lets_it_back():
    async def scenario(lab):
        sims, gateway = await fleet(lab, ejection={"wait": 500})
        load = asyncio.create_task(arrivals(lab, gateway, 5, 25, stream=True))
        sims[0].set_fault("slow")
        await lab.until(lambda: ejected(gateway))
        await sims[0].kill()
        await lab.until(lambda: not ejected(gateway), 4)
        await sims[0].start()
        sims[0].set_fault("slow")
        await lab.until(lambda: ejected(gateway), 10)
        await gateway.reload(*sims, ejection={"enabled": False})
        await lab.until(lambda: not ejected(gateway), 2)
        await durations(await load)

    run(scenario)
