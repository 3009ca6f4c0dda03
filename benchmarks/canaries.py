"""How soon canaries act, what they see and what they cost: `python -m benchmarks.canaries`."""

import argparse
import asyncio
import random
import shutil
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from backstay.config.schema import Canary
from backstay.engines import canary
from backstay.policy.canary_distance import DRIFT, EXACT, GROSS, distance
from backstay.records.canary import Sample
from backstay.runtime.llamacpp import command
from tests.engines.fetching import over_http
from tests.support.bit_flips import flip_exponent_bits
from tests.support.gateway import Lab, until
from tests.support.llamacpp import free_port, running, server_and_model


async def turn_wrong(lab):
    """Seconds to the first baseline, and from the fault to the replica's last request."""
    sims = [await lab.sim(token_gap_s=0.02, logprob_drift=0.1) for _ in range(3)]
    gateway = await lab.gateway(*sims, canary={"interval": "1s"}, poll_interval=1)
    ready_s = time.time()
    await until(lambda: all(replica.canary.answered for replica in gateway.status().replicas))
    baseline_s = time.time() - ready_s

    async def call():
        while not gateway.status().replicas[0].canary.quarantines:
            await gateway.chat()
        await gateway.chat()

    callers = asyncio.gather(*(call() for _ in range(12)))
    await asyncio.sleep(1 + random.random())
    sims[0].set_fault("wrong")
    fault_s = time.time()
    await callers
    there = [r for r in gateway.records if any(attempt.replica == "a" for attempt in r.attempts)]
    return baseline_s, max(record.time_s + record.queue_s for record in there) - fault_s


async def simulated(runs):
    results = []
    for _ in range(runs):
        async with AsyncExitStack() as stack:
            results.append(await turn_wrong(Lab(stack)))
    for what, times in zip(
        ("First baseline", "Last request"), zip(*results, strict=True), strict=True
    ):
        print(f"{what}: median {statistics.median(times):.2f} s, at most {max(times):.2f} s")


async def real(runs):
    server, model = server_and_model()
    with tempfile.TemporaryDirectory() as scratch:
        copy, port = Path(shutil.copy(model, scratch)), free_port()
        with running(command(server, copy, port=port), port) as started:
            async with over_http(started.url) as fetch:
                await flip_and_ask(fetch, copy, runs)


async def flip_and_ask(fetch, path, runs):
    identity, times = (await canary.identify("llamacpp", fetch, ["smol"])).identity, []

    async def ask():
        start_s = time.monotonic()
        steps = canary.read((await fetch(*canary.request(identity))).body)
        times.append(time.monotonic() - start_s)
        return Sample(identity, "", steps, True, start_s)

    baseline, moved = await ask(), []
    for seed in range(runs):
        flip_exponent_bits(path, seed=seed)
        moved.append(distance(baseline, await ask()))
        flip_exponent_bits(path, seed=seed)
    assert distance(baseline, await ask()) == 0, "the model was not restored"
    for name, margin in (("idle", EXACT), ("busy", DRIFT), ("gross", GROSS)):
        print(f"Past the {name} margin: {sum(by > margin for by in moved)} of {runs} corruptions")
    took_s = statistics.median(times)
    print(f"A canary takes {took_s:.2f} s, or {took_s / Canary().interval:.2%} of the interval")


if __name__ == "__main__":
    parts = {"simulated": simulated, "real": real}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, help="`real` needs llama.cpp")
    parser.add_argument("--runs", type=int, default=10)
    arguments = parser.parse_args()
    uvloop.run(parts[arguments.part](arguments.runs))
