"""Runs a drill on the virtual clock."""

from backstay.config.schema import Config
from backstay.drills.runner import run_drill
from backstay.drills.stage import Wiring
from tests.support.virtual import VirtualSim, run


def fleet(*replicas, **config):
    """Each replica is a dict of its config, less its name and URL."""
    named = [
        {"url": f"http://r{number}.invalid", "name": f"r{number}", **own}
        for number, own in enumerate(replicas)
    ]
    return Config.model_validate({"replicas": named, **config})


def drilled(name, config, *, seed=0, **options):
    async def scenario(lab):
        wiring = Wiring(lambda settings: VirtualSim(lab.loop, settings), lab.network.bind)
        return await run_drill(name, config, wiring=wiring, **options)

    return run(scenario, seed)
