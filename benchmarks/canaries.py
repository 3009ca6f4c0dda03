"""How soon canaries act, what they see and what they cost: `python -m benchmarks.canaries`."""

import argparse
import asyncio
import itertools
import random
import shutil
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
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


async def on_real(part, runs):
    server, model = server_and_model()
    with tempfile.TemporaryDirectory() as scratch:
        copy, port = Path(shutil.copy(model, scratch)), free_port()
        with running(command(server, copy, port=port), port) as started:
            async with over_http(started.url) as fetch:
                await part(started, fetch, copy, runs)


async def flip_and_ask(server, fetch, path, runs):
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


async def flip_under_load(server, fetch, path, runs):
    """The first `runs` corruptions that the margin under load would hide."""
    identity = (await canary.identify("llamacpp", fetch, ["smol"])).identity

    async def ask():
        steps = canary.read((await fetch(*canary.request(identity))).body)
        return Sample(identity, "", steps, True, 0)

    baseline, seeds = await ask(), itertools.count()
    while runs:
        flip = partial(flip_exponent_bits, path, seed=next(seeds))
        flip()
        by = distance(baseline, await ask())
        flip()
        if EXACT < by <= DRIFT:
            async with AsyncExitStack() as stack:
                took_s, found = await hide_under_load(Lab(stack), server, flip)
            flip()
            runs -= 1
            print(f"Moved by {by:.3f}: out in {took_s:.1f} s, {found.idle_checks} idle check(s)")


async def hide_under_load(lab, server, flip):
    """Two simulated replicas stand in while the real one is let fall idle."""
    sims = [await lab.sim(model="smol", token_gap_s=0.1) for _ in range(2)]
    gateway = await lab.gateway(server, *sims, canary={"interval": "1s"}, poll_interval=1)

    def found():
        return gateway.status().replicas[0].canary

    async def call(tokens):
        body = {"model": "smol", "prompt": "Once upon", "max_tokens": tokens, "ignore_eos": True}
        while not found().quarantines:
            assert (await gateway.post("/v1/completions", body)).status_code == 200

    await until(lambda: found().answered >= 2)
    callers = asyncio.gather(*(call(tokens) for tokens in range(15, 33, 3)))
    await until(lambda: gateway.status().replicas[0].requests_in_flight)
    flip()
    flipped_s = time.time()
    await asyncio.wait_for(callers, 120)
    return found().served_wrong.until_s - flipped_s, found()


if __name__ == "__main__":
    parts = {
        "simulated": simulated,
        "real": partial(on_real, flip_and_ask),
        "busy": partial(on_real, flip_under_load),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, help="`real` and `busy` need llama.cpp")
    parser.add_argument("--runs", type=int, default=10)
    arguments = parser.parse_args()
    uvloop.run(parts[arguments.part](arguments.runs))
