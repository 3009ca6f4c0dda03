import asyncio
from collections import Counter

import pytest

from tests.support.gateway import code, events
from tests.support.virtual import run

SHORT = {"answer_tokens": 20, "token_gap_s": 0.02}
TENANTS = {name: {"keys": [name], "priority": name} for name in ("high", "low")}


@pytest.fixture(autouse=True)
def _recoveries_are_logged(caplog):
    caplog.set_level("INFO", "backstay")


async def placed(lab, *paths, **config):
    sims = [await lab.sim(**SHORT) for _ in paths]
    replicas = [
        dict(zip(("region", "zone", "node"), path.split("/"), strict=False), url=sim.url)
        for sim, path in zip(sims, paths, strict=True)
    ]
    return sims, replicas, await lab.gateway(*replicas, hedging={"enabled": False}, **config)


async def load(gateway, for_s, gap_s=0.05, **fields):
    replies = []
    for _ in range(round(for_s / gap_s)):
        replies.append(gateway.chat(**{"stream": True, **fields}))
        await asyncio.sleep(gap_s)
    return [await reply for reply in replies]


def warnings(lab):
    return [line for _, level, line in lab.logs if level == "WARNING"]


def outages(gateway):
    return [(outage.kind, outage.name, outage.replicas) for outage in gateway.status().outages]


def failed_on(gateway):
    return Counter(a.replica for r in gateway.records for a in r.attempts if a.verdict != "ok")


@pytest.mark.parametrize(
    ("count", "kind", "name"), [(2, "node", "eu/x/1"), (3, "zone", "eu/x"), (4, "region", "eu")]
)
def test_a_domain_that_refuses_connections_is_one_event_and_so_is_its_return(count, kind, name):
    async def scenario(lab):
        sims, _, gateway = await placed(lab, "eu/x/1", "eu/x/1", "eu/x/2", "eu/y/3", "us/z/4")
        loading = asyncio.create_task(load(gateway, 8))
        await asyncio.sleep(2.3)
        for sim in sims[:count]:
            await sim.kill()
        assert all(events(reply)[-1] == "[DONE]" for reply in await loading)
        assert outages(gateway) == [(kind, name, list("abcd"[:count]))]
        assert max(len(record.attempts) for record in gateway.records) == 2
        (line,) = warnings(lab)
        assert line.startswith(f"{kind} {name!r} is lost")
        lab.logs.clear()
        for sim in sims[:count]:
            await sim.start()
        await asyncio.sleep(4)
        assert outages(gateway) == []
        ((*_, line),) = lab.logs
        assert line.startswith(f"{kind} {name!r} is back")
        assert {d.name: d.outages for d in gateway.status().domains if d.outages} == {name: 1}

    run(scenario)


def test_one_refused_attempt_is_all_that_a_lost_zone_costs_callers():
    async def scenario(lab):
        sims, _, gateway = await placed(lab, *["eu/x"] * 4, *["eu/y"] * 4, poll_interval=60)
        await asyncio.sleep(1)
        for sim in sims[:4]:
            await sim.kill()
        await load(gateway, 2, gap_s=0.02)
        assert sum(failed_on(gateway).values()) == 1

    run(scenario)


@pytest.mark.parametrize("how", ["hang", "black_hole"])
def test_a_zone_that_goes_dark_is_left_as_one_and_loses_no_answer(how):
    async def scenario(lab):
        sims, _, gateway = await placed(
            lab, *["eu/x"] * 3, *["eu/y"] * 3, location={"zone": "x"}, failover={"stall_timeout": 2}
        )
        loading = asyncio.create_task(load(gateway, 12))
        await asyncio.sleep(3)
        for sim in sims[:3]:
            sim.set_fault("hang") if how == "hang" else sim.black_hole()
        replies = await loading
        assert all(events(reply)[-1] == "[DONE]" for reply in replies)
        assert max(reply.duration_s for reply in replies) < replies[0].duration_s + 2 + 2
        assert max(len(record.attempts) for record in gateway.records) == 2
        assert outages(gateway) == [("zone", "eu/x", list("abc"))]
        assert len(warnings(lab)) == 1
        for sim in sims[:3]:
            sim.clear_fault()
            sim.reconnect()
        await asyncio.sleep(10)
        assert outages(gateway) == []
        assert sum("is back" in line for *_, line in lab.logs) == 1
        assert {r.headers["x-backstay-replica"] for r in await load(gateway, 2)} >= set("abc")

    run(scenario)


def test_an_idle_zone_that_goes_dark_is_found_by_no_caller():
    async def scenario(lab):
        sims, _, gateway = await placed(lab, "eu/x", "eu/x", "eu/y", "eu/y")
        for sim in sims[:2]:
            sim.set_fault("hang")
        await asyncio.sleep(4.1)
        assert {replica.state for replica in gateway.status().replicas} == {"ready"}
        await load(gateway, 2)
        assert not failed_on(gateway)

    run(scenario)


def test_a_neighbours_stall_frees_a_request_on_a_dark_replica_that_has_never_answered():
    async def scenario(lab):
        sims, _, gateway = await placed(lab, "eu/x", "eu/x", "eu/y", location={"zone": "x"})
        first = gateway.chat(stream=True)
        await lab.until(lambda: first.first_token_s)
        for sim in sims[:2]:
            sim.set_fault("hang")
        assert (await gateway.chat()).duration_s < 15
        assert gateway.verdicts() == [("b", "moved"), ("c", "ok")]
        await first

    run(scenario)


def test_one_replicas_failure_is_told_as_its_own_and_its_zone_serves_on():
    async def scenario(lab):
        sims, _, gateway = await placed(lab, "eu/x", "eu/x", "eu/y")
        await sims[0].kill()
        assert {r.headers["x-backstay-replica"] for r in await load(gateway, 4)} == {"b", "c"}
        (line,) = warnings(lab)
        assert line.startswith("replica 'a' is down")
        assert outages(gateway) == []

    run(scenario)


def test_an_outage_outlasts_a_reload_and_ends_when_its_zone_leaves_the_config():
    async def scenario(lab):
        sims, replicas, gateway = await placed(lab, "eu/y", "eu/x", "eu/x")
        for sim in sims[1:]:
            await sim.kill()
        await lab.until(lambda: outages(gateway))
        await gateway.reload(*replicas, location={"zone": "x"})
        await load(gateway, 3)
        assert (len(outages(gateway)), len(warnings(lab))) == (1, 1)
        await gateway.reload(replicas[0])
        await load(gateway, 3)
        assert outages(gateway) == []

    run(scenario)


@pytest.mark.parametrize("is_lost", [True, False])
def test_low_priority_is_shed_quickly_only_when_capacity_is_lost(is_lost):
    async def scenario(lab):
        each = {"max_concurrency": 2}
        sims, _, gateway = await placed(lab, "eu/x", "eu/y", each=each, tenants=TENANTS)
        if is_lost:
            await sims[0].kill()
        high, low = await asyncio.gather(
            load(gateway, 15, 0.4, headers={"x-api-key": "high"}, stream=False),
            load(gateway, 15, 0.1, headers={"x-api-key": "low"}, stream=False),
        )
        shed = [reply for reply in low if reply.status_code != 200]
        assert {reply.status_code for reply in high} == {200}
        assert gateway.status().lanes[0].shed == len(shed)
        assert bool(shed) == is_lost
        if is_lost:
            assert {code(reply) for reply in shed} == {(503, "overloaded")}
            assert all(reply.headers["retry-after"] and reply.duration_s < 2.1 for reply in shed)
            assert max(reply.duration_s for reply in high) < 1.5

    run(scenario)
