import asyncio

import pytest

from backstay.drills.staging import Staging, run_on_staging
from backstay.records.advice import Advice
from backstay.records.drill import Injection
from tests.support.virtual import run

MARK = "a" * 32
ALLOWED = {"drills": {"allow": True}, "failover": {"stall_timeout": 2}}


async def start(lab, **config):
    places = [{"node": name, "zone": name, "region": name} for name in "xy"]
    replicas = [{"url": (await lab.sim()).url, **place} for place in places]
    return await lab.gateway(*replicas, **config)


def inject(gateway, *order):
    gateway.process.run(gateway.gateway.advise, Advice(injection=Injection(*order)))
    return gateway.status()


async def drill(gateway, name, url=None):
    async def status():
        return gateway.status()

    async def order(own):
        return inject(gateway, own.mark, own.lasts_s, own.fault, own.replicas)

    url = url or f"http://127.0.0.1:{gateway.port.number}"
    return await run_on_staging(name, Staging(url, "", status, order), 10)


def states(gateway):
    return [replica.state for replica in gateway.status().replicas]


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize("name", ["replica-kill", "replica-hang", "zone-loss", "region-loss"])
def test_a_staging_drill_passes_only_with_failover_and_leaves_the_fleet_well(name, resume):
    async def scenario(lab):
        gateway = await start(lab, **ALLOWED | {"failover": {"stall_timeout": 2, "resume": resume}})
        result = await drill(gateway, name)
        assert (result.passed, result.answers_lost > 0) == (resume, not resume), result
        assert gateway.status().drill is None
        assert gateway.records and all(record.drill for record in gateway.records)
        await lab.until(lambda: states(gateway) == ["ready"] * 2)
        await lab.until(lambda: not any(r.exclusions for r in gateway.status().replicas))

    run(scenario)


def test_a_gateway_that_does_not_allow_drills_takes_no_fault():
    async def scenario(lab):
        gateway = await start(lab)
        assert inject(gateway, MARK, 60, "kill", ["a", "b"]).drill is None
        assert (await gateway.chat()).status_code == 200

    run(scenario)


def test_a_fault_expires_by_itself_and_no_other_drill_can_change_it():
    async def scenario(lab):
        gateway = await start(lab, **ALLOWED)
        assert (
            "a drill makes a seem to fail" in inject(gateway, MARK, 20, "kill", ["a"]).warnings[-1]
        )
        assert inject(gateway, "b" * 32, 0).drill.replicas == ["a"]
        await asyncio.sleep(19)
        assert states(gateway) == ["down", "ready"]
        await asyncio.sleep(3)
        assert (states(gateway), gateway.status().drill) == (["ready"] * 2, None)

    run(scenario)


def test_a_fault_is_lifted_for_good_once_the_budget_burns():
    async def scenario(lab):
        gateway = await start(lab, **ALLOWED)
        inject(gateway, MARK, 600, "kill", ["a", "b"])
        for _ in range(5):
            assert (await gateway.chat()).status_code >= 500
        assert "5 of 5 requests failed" in gateway.status().drill.stopped
        inject(gateway, MARK, 600, "kill", ["a", "b"])
        await asyncio.sleep(2)
        assert (await gateway.chat()).status_code == 200

    run(scenario)


def test_a_reload_ends_a_drill():
    async def scenario(lab):
        gateway = await start(lab, **ALLOWED)
        inject(gateway, MARK, 600, "kill", ["a", "b"])
        await gateway.reload(*lab.sims)
        await asyncio.sleep(2)
        assert gateway.status().drill is None
        assert (await gateway.chat()).status_code == 200

    run(scenario)


def test_only_the_running_drills_secret_marks_a_request():
    async def scenario(lab):
        gateway = await start(lab, **ALLOWED)
        await gateway.chat(headers={"x-backstay-drill": MARK})
        shown = inject(gateway, MARK, 600).drill.id
        for mark in ("true", shown, MARK):
            await gateway.chat(headers={"x-backstay-drill": mark})
        assert gateway.status().drill.requests == 1
        inject(gateway, MARK, 0)
        await gateway.chat(headers={"x-backstay-drill": MARK})
        assert [record.drill for record in gateway.records] == [False, False, False, True, False]

    run(scenario)


def test_a_drill_whose_requests_miss_the_gateway_injects_nothing_and_fails():
    async def scenario(lab):
        gateway = await start(lab, **ALLOWED)
        result = await drill(gateway, "zone-loss", (await lab.sim()).url)
        assert (result.passed, result.summary) == (False, "no fault was injected")
        assert "no request reached" in result.failures[0]

    run(scenario)
