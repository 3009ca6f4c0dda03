"""Overloads simulated engines, and reads the verdict and the demand off the real gateway."""

import asyncio

import pytest

from backstay.console.queues import Queues
from tests.support.virtual import run

LONG = "word " * 700
SMALL_MEMORY = {"context_tokens": 4096, "kv_tokens": 4096}


@pytest.mark.parametrize(
    ("engine", "config", "prompt", "verdict", "holds", "wanted_slots"),
    [
        ({"slots": 64}, {}, "Hi", "fine", [None], 20),
        ({"slots": 4}, {}, "Hi", "compute-bound", ["slots"], 20),
        ({}, {"each": {"max_concurrency": 2}}, "Hi", "compute-bound", ["max_concurrency"], 20),
        (SMALL_MEMORY, {}, LONG, "memory-bound", ["kv_tokens", "slots"], 20),
        ({"slots": 4, "engine": "llamacpp"}, {}, "Hi", "unknown", ["slots"], 20),
        ({}, {"limits": {"global_concurrency": 3}}, "Hi", "limited", ["global_concurrency"], 3),
        (
            {},
            {"lanes": [{"name": "l", "concurrency": 3}]},
            "Hi",
            "limited",
            ["lane_concurrency"],
            3,
        ),
        ({}, {"limits": {"max_batch_tokens": 3000}}, LONG, "limited", ["max_batch_tokens"], 20),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_each_kind_of_overload_gets_its_verdict(
    engine, config, prompt, verdict, holds, wanted_slots
):
    async def scenario(lab):
        sim = await lab.sim(token_gap_s=0.2, answer_tokens=40, **engine)
        gateway, queues = await lab.gateway(sim, **config), Queues()
        replies = [gateway.chat(f"{n} {prompt}", stream=True) for n in range(20)]
        await asyncio.sleep(3)
        queues.note(gateway.status(), 0)
        await asyncio.sleep(2.5)
        status = gateway.status()
        (found,), (demand,) = queues.bottlenecks(status, 2.5), status.models
        assert found.verdict == verdict, found.sentence
        assert demand.hold in holds
        assert (demand.running + demand.queued, demand.wanted_slots) == (20, wanted_slots)
        await asyncio.gather(*replies)

    run(scenario)
