"""One remedy must not undo another, or be an outage itself. On the virtual clock."""

import asyncio

import pytest

from backstay.records.advice import Advice, Drain
from tests.support.tails import arrivals
from tests.support.virtual import run

TENANTS = {"high": {"keys": ["high"], "priority": "high"}, "normal": {"keys": ["normal"]}}
FALLBACK = {"sim": {"fallback": {"model": "small"}}}


def outcomes(gateway):
    return {record.outcome for record in gateway.records}


async def crowd(lab, gateway, seconds, **callers):
    async def keep_asking(tenant, end_s):
        while lab.now() < end_s:
            await gateway.chat(str(lab.now()), stream=True, headers={"x-api-key": tenant})

    tenants = [tenant for tenant, count in callers.items() for _ in range(count)]
    await asyncio.gather(*(keep_asking(tenant, lab.now() + seconds) for tenant in tenants))


@pytest.mark.parametrize("fault", ["hang", "livelock"])
def test_a_model_whose_only_replica_hangs_falls_back(fault):
    async def scenario(lab):
        big, small = await lab.sim(), await lab.sim(model="small")
        gateway = await lab.gateway(big, small, models=FALLBACK, failover={"stall_timeout": 2})
        await gateway.chat()
        big.set_fault(fault)
        first, second = await gateway.chat(), await gateway.chat()
        assert first.json()["model"] == second.json()["model"] == "small"
        assert first.duration_s < 6 and second.duration_s < 2

    run(scenario)


def test_the_output_cap_fits_the_fallbacks_context():
    async def scenario(lab):
        big = await lab.sim()
        small = await lab.sim(model="small", engine="sglang", context_tokens=2048)
        gateway = await lab.gateway(big, small, models=FALLBACK, limits={"max_output_tokens": 4096})
        await big.kill()
        reply = await gateway.chat()
        assert reply.status_code == 200
        assert 1900 < int(reply.headers["x-backstay-max-output-tokens"]) < 2048

    run(scenario)


def test_another_models_dead_replica_sheds_nothing():
    async def scenario(lab):
        own, other = await lab.sim(), await lab.sim(model="other")
        await other.kill()
        gateway = await lab.gateway(
            own, other, each={"max_concurrency": 2}, tenants=TENANTS, models={"other": {}}
        )
        await crowd(lab, gateway, 8, normal=4, high=1)
        assert outcomes(gateway) == {"good"}

    run(scenario)


def test_an_ejection_sheds_nothing():
    async def scenario(lab):
        sims = [await lab.sim(token_gap_s=gap_s) for gap_s in (0.02, 0.02, 0.08)]
        gateway = await lab.gateway(*sims, each={"max_concurrency": 2}, tenants=TENANTS)
        await crowd(lab, gateway, 6, normal=3)
        assert "slow" in gateway.status().replicas[2].exclusions
        await crowd(lab, gateway, 8, normal=7, high=2)
        assert outcomes(gateway) == {"good"}

    run(scenario)


def test_a_drain_moves_no_stream_to_a_full_replica():
    async def scenario(lab):
        sims = await lab.sim(answer_tokens=150), await lab.sim(answer_tokens=600)
        gateway = await lab.gateway(*sims, each={"max_concurrency": 1})
        reply, _ = gateway.chat(stream=True), gateway.chat(stream=True)
        await lab.until(lambda: reply.first_token_s)
        gateway.process.run(gateway.gateway.advise, Advice(1, {"a": Drain(0, move=True)}))
        await reply
        assert gateway.verdicts(0) == [("a", "ok")]

    run(scenario)


@pytest.mark.parametrize("gap_s", [0, 0.002, 0.02])
def test_a_lone_stream_outlives_two_replicas_that_die_together(gap_s):
    async def scenario(lab):
        sims = [await lab.sim() for _ in range(3)]
        gateway = await lab.gateway(*sims)
        reply = gateway.chat(stream=True)
        await asyncio.sleep(0.3)
        await sims[0].kill()
        await asyncio.sleep(gap_s)
        await sims[1].kill()
        await reply
        assert outcomes(gateway) == {"good"}

    run(scenario)


@pytest.mark.parametrize(("errors", "answered_by"), [(1, "a"), (2, "b")])
@pytest.mark.parametrize("fault", ["queue_full", "error"])
def test_only_its_last_attempt_takes_a_session_off_its_version(fault, errors, answered_by):
    async def scenario(lab):
        old, new = await lab.sim(), await lab.sim()
        versions = [{"name": "1", "weight": 1}, {"name": "2", "weight": 0}]
        gateway = await lab.gateway(
            {"url": old.url, "version": "1"},
            {"url": new.url, "version": "2"},
            models={"sim": {"versions": versions}},
        )
        old.set_fault(fault, count=errors)
        assert (await gateway.chat()).headers["x-backstay-replica"] == answered_by

    run(scenario)


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_kept_until_whole_outruns_a_rolling_restart(stream):
    async def scenario(lab):
        sims = [await lab.sim() for _ in range(3)]
        gateway = await lab.gateway(*sims, tenants={"t": {"keys": ["t"], "hold": "unsafe"}})
        fields = {"stream": stream, "n": 2, "headers": {"x-api-key": "t"}}
        reply = gateway.chat(**fields)
        for _ in range(4):
            await asyncio.sleep(0.9)
            (sim,) = [sim for sim in sims if sim.stats().running]
            await sim.stop()
            await sim.start()
        await reply
        assert outcomes(gateway) == {"good"} and len(gateway.verdicts()) == 5

    run(scenario)


def test_a_hang_is_found_although_requests_expire_before_the_stall_timeout():
    async def scenario(lab):
        sims = [await lab.sim() for _ in range(2)]
        gateway = await lab.gateway(*sims, limits={"request_timeout": 4})
        await arrivals(lab, gateway, 4, 3, stream=True)
        sims[0].set_fault("livelock")
        await arrivals(lab, gateway, 4, 13, stream=True)
        assert "stall" in gateway.status().replicas[0].exclusions

    run(scenario)
