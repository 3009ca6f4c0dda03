from backstay.config.schema import Config
from tests.support.gateway import until


async def test_canaries_follow_the_replicas_and_the_switch_of_a_reloaded_config(lab):
    first, second = await lab.sim(), await lab.sim()
    gateway = await lab.gateway(first)

    def states():
        return {r.name: r.canary and r.canary.state for r in gateway.status().replicas}

    async def reload(canary):
        replicas = [{"name": "b", "url": second.url}]
        await gateway.gateway.reconfigure(Config(replicas=replicas, canary=canary))

    await reload({"interval": 0.1})
    await until(lambda: states() == {"b": "good"})
    second.set_fault("garbage")
    await until(lambda: not gateway.status().ready)
    await reload({"enabled": False})
    await until(lambda: states() == {"b": None} and gateway.status().ready)
