"""Promised throughput under a flood, on the virtual clock. `pytest -s` prints the figures."""

import asyncio
import contextlib

import pytest

from backstay.ledger import throughput
from backstay.ledger.totals import Scope
from tests.support.ledger import filled
from tests.support.virtual import run

PROMISE = 10  # tokens a second, where one stream makes about 4
FLOOD_TOKENS, OWN_TOKENS = 400, 20
SLOTS = 8


def tenants(promise=PROMISE, **own):
    provisioned = {"provisioned": {"tokens_per_second": promise, **own}} if promise else {}
    return {
        "acme": {"keys": ["acme"], "priority": "low", **provisioned},
        "flood": {"keys": ["flood"], "priority": "high"},
    }


async def fleet(lab, replicas=3, promise=PROMISE, slots=SLOTS, **config):
    sims = [await lab.sim(slots=SLOTS, token_gap_s=0.2, answer_tokens=999) for _ in range(replicas)]
    config.setdefault("tenants", tenants(promise))
    gateway = await lab.gateway(*sims, each={"max_concurrency": slots}, **config)
    await ask(gateway, "flood", 20)  # so that a pace is known
    return sims, gateway


def ask(gateway, tenant, tokens, stream=True):
    headers = {"authorization": f"Bearer {tenant}"}
    return gateway.chat(stream=stream, max_tokens=tokens, headers=headers)


@contextlib.asynccontextmanager
async def asking(gateway, tenant, callers, tokens, stream=True):
    """Each caller asks again as soon as it is answered."""

    async def keep_asking():
        while True:
            reply = ask(gateway, tenant, tokens, stream)
            try:
                if (await reply).status_code != 200:
                    await asyncio.sleep(5)
            finally:
                reply.cancel()

    tasks = [asyncio.create_task(keep_asking()) for _ in range(callers)]
    await asyncio.sleep(1)
    yield
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.sleep(0.1)


async def rate_of(gateway, tenant, callers, tokens, for_s=60, stream=True):
    before = len(gateway.records)
    async with asking(gateway, tenant, callers, tokens, stream):
        await asyncio.sleep(for_s - 1)
    return sum(r.output_tokens for r in gateway.records[before:] if r.tenant == tenant) / for_s


def warnings(gateway):
    return list(gateway.gateway._traffic.warnings.values())


def minutes(tmp_path, records):
    with contextlib.closing(filled(tmp_path, records)) as ledger, ledger.reading() as connection:
        return throughput.count(connection, Scope("acme"), 0, float("inf"))


def under_flood(stream=True, **config):
    async def scenario(lab):
        _, gateway = await fleet(lab, **config)
        async with asking(gateway, "flood", 40, FLOOD_TOKENS, stream):
            rate = await rate_of(gateway, "acme", 8, OWN_TOKENS, stream=stream)
        return rate, gateway.records

    return run(scenario)


def test_a_promise_holds_through_a_flood_that_starves_a_tenant_without_one(tmp_path):
    (kept, records), (unkept, _) = under_flood(), under_flood(promise=None)
    print(f"promised {PROMISE}: given {kept:.1f}, and {unkept:.1f} with no promise")
    assert unkept == 0
    assert PROMISE <= kept < 2 * PROMISE
    good, bad = minutes(tmp_path, records)
    assert good and not bad
    assert {(r.tenant, r.promised) for r in records} == {("acme", PROMISE), ("flood", 0)}
    assert {r.provisioned for r in records if r.tenant == "acme"} == {True, False}


@pytest.mark.parametrize(
    "config",
    [
        {"stream": False},
        {"limits": {"global_concurrency": 12}},
        {"lanes": [{"name": "only", "concurrency": 12, "queue": 2}]},
    ],
    ids=["plain calls", "a global limit", "a lane's limit and a full queue"],
)
def test_a_promise_holds_with(config):
    rate, records = under_flood(**config)
    assert rate >= PROMISE
    assert {r.reason for r in records if r.tenant == "acme"} <= {"", "caller_left"}


def test_an_idle_promise_costs_others_only_its_room():
    async def scenario(lab, promise):
        _, gateway = await fleet(lab, promise=promise)
        rate = await rate_of(gateway, "flood", 40, FLOOD_TOKENS, for_s=30)
        return rate, gateway.gateway._traffic.scheduler.kept.slots.total()

    beside, kept = run(lambda lab: scenario(lab, PROMISE))
    alone, _ = run(lambda lab: scenario(lab, None))
    print(f"others get {beside:.1f} beside {kept} idle slots, and {alone:.1f} with no promise")
    assert kept == 6
    assert alone * 0.74 <= beside < alone


def test_a_promise_outlives_a_reload_and_a_replica(tmp_path):
    async def scenario(lab):
        sims, gateway = await fleet(lab)
        async with asking(gateway, "flood", 40, FLOOD_TOKENS):
            await gateway.reload(*sims, each={"max_concurrency": SLOTS}, tenants=tenants())
            measuring = asyncio.create_task(rate_of(gateway, "acme", 8, OWN_TOKENS))
            await asyncio.sleep(7)
            await sims[0].kill()
            assert await measuring >= PROMISE
        return [r for r in gateway.records if r.tenant == "acme"]

    records = run(scenario)
    assert any(r.resumes for r in records)
    assert {r.reason for r in records} == {"", "caller_left"}
    assert minutes(tmp_path, records)[1] == 0


def test_a_promise_beyond_the_fleet_leaves_others_room_and_is_warned_of_and_breached(tmp_path):
    async def scenario(lab):
        _, gateway = await fleet(lab, replicas=1, promise=1000)
        async with asking(gateway, "acme", 20, OWN_TOKENS):
            # A fair half of the two slots that are left.
            assert await rate_of(gateway, "flood", 4, OWN_TOKENS) > 3
        [warning] = warnings(gateway)
        assert "'acme' is promised 1000" in warning and "more than can be kept" in warning
        return gateway.records

    assert minutes(tmp_path, run(scenario))[1] >= 1


def test_a_record_has_the_promise_of_its_arrival_and_a_removed_one_frees_its_room():
    async def scenario(lab):
        sims, gateway = await fleet(lab, replicas=1)
        each, first = {"max_concurrency": SLOTS}, ask(gateway, "acme", 40)
        await asyncio.sleep(1)
        await gateway.reload(*sims, each=each, tenants=tenants(5))
        await asyncio.sleep(1)
        await ask(gateway, "acme", 2)
        await first
        assert [r.promised for r in gateway.records[1:]] == [5, PROMISE]
        async with asking(gateway, "flood", 10, FLOOD_TOKENS):
            assert gateway.status().lanes[0].running < SLOTS
            await gateway.reload(*sims, each=each, tenants=tenants(None))
            assert gateway.status().lanes[0].running == SLOTS

    run(scenario)


def test_a_promise_of_an_unknown_model_keeps_nothing_and_is_warned_of():
    async def scenario(lab):
        _, gateway = await fleet(lab, replicas=1, tenants=tenants(model="other"))
        await ask(gateway, "acme", 2)
        assert not gateway.records[-1].promised
        assert "no replica serves its model" in warnings(gateway)[0]
        assert not gateway.gateway._traffic.scheduler.kept.slots

    run(scenario)


def test_a_replica_still_learns_its_capacity_beside_idle_room():
    async def scenario(lab):
        sim = await lab.sim(slots=32, token_gap_s=0.2, answer_tokens=999)
        gateway = await lab.gateway(sim, tenants=tenants())
        async with asking(gateway, "flood", 80, 40):
            await asyncio.sleep(30)
            assert gateway.status().replicas[0].max_concurrency == 32
            assert await rate_of(gateway, "acme", 8, OWN_TOKENS, for_s=30) >= PROMISE
        assert "set its max_concurrency" in warnings(gateway)[0]

    run(scenario)
