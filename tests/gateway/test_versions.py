from backstay.records.advice import Advice, Rollback
from tests.support.gateway import events
from tests.support.virtual import run

ALL_NEW = {"sim": {"versions": [{"name": "v1", "weight": 0}, {"name": "v2", "weight": 1}]}}


def test_a_stream_resumes_on_its_own_version_after_a_rollback():
    async def scenario(lab):
        sims = {name: await lab.sim() for name in "abc"}
        versions = zip(sims.values(), ("v1", "v2", "v2"), strict=True)
        replicas = [{"url": sim.url, "version": version} for sim, version in versions]
        gateway = await lab.gateway(*replicas, models=ALL_NEW)
        reply = gateway.chat(stream=True)
        await lab.until(lambda: reply.first_token_s)
        gateway.gateway.advise(Advice(1, rollbacks={"sim": Rollback("v1", 0)}))
        await sims[reply.headers["x-backstay-replica"]].kill()
        assert events(await reply)[-1] == "[DONE]"
        assert {name for name, _ in gateway.verdicts()} == {"b", "c"}
        assert (await gateway.chat()).headers["x-backstay-replica"] == "a"

    run(scenario)


def test_a_rollback_to_a_version_that_is_down_or_gone_fails_nobody_and_is_warned_of():
    async def scenario(lab):
        old, new = await lab.sim(), {"url": (await lab.sim()).url, "version": "v2", "name": "b"}
        gateway = await lab.gateway({"url": old.url, "version": "v1"}, new, models=ALL_NEW)
        gateway.gateway.advise(Advice(1, rollbacks={"sim": Rollback("v1", 0)}))
        await old.kill()
        assert (await gateway.chat()).headers["x-backstay-replica"] == "b"
        assert "'v1' of 'sim' has no replica ready" in gateway.status().warnings[0]
        await gateway.reload(new, models=ALL_NEW)
        assert (await gateway.chat()).status_code == 200
        assert "a version that no replica has" in gateway.status().warnings[0]

    run(scenario)
