"""A replica that no peer can vouch for is not kept out for having mended."""

import asyncio

from tests.support.virtual import run


def test_one_that_came_up_wrong_serves_once_it_answers_as_it_used_to():
    async def scenario(lab):
        a, b = await lab.sim(), await lab.sim(engine="sglang")
        gateway = await lab.gateway(a, b, canary={"interval": 4})
        await asyncio.sleep(20)
        await a.restart()
        a.set_fault("wrong")
        await asyncio.sleep(20)
        assert "changed at a restart" in gateway.status().warnings[0]
        a.clear_fault()
        await asyncio.sleep(20)
        status = gateway.status()
        assert (status.replicas[0].exclusions, status.warnings) == ({}, [])

    run(scenario)
