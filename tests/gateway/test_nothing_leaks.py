import asyncio
import random

import pytest

from tests.support.scripted import DONE, delta

FATES = (
    lambda e: e.reply(),
    lambda e: e.stream(delta("a"), delta(finish="stop"), DONE),
    lambda e: e.stream(delta("a")),
    lambda e: e.begin(delta("a")),
    lambda e: e.reply({}, 400),
    lambda e: e.reply({}, 404),
    lambda e: e.reply({}, 429),
    lambda e: e.reply({}, 500),
    lambda e: e.reset(),
    lambda e: None,
)


async def run_mix(lab, seed, requests):
    rng = random.Random(seed)
    loop = asyncio.get_running_loop()

    def answer(exchange):
        fate = rng.choice(FATES[:2] if rng.random() < 0.4 else FATES)
        loop.call_later(rng.random() * 0.02, lambda: exchange.closed.is_set() or fate(exchange))

    engines = [await lab.scripted(answer) for _ in range(3)]
    gateway = await lab.gateway(
        *engines,
        each={"max_concurrency": 3},
        tenants={p: {"keys": [p], "priority": p, "concurrency": 20} for p in ("high", "low")},
        limits={"max_batch_tokens": 3000, "per_user_concurrency": 6, "global_concurrency": 8},
        lanes=[
            {"name": "short", "max_input_tokens": 200, "queue": 6, "timeout": 0.15},
            {
                "name": "long",
                "max_input_tokens": 30_000,
                "concurrency": 3,
                "queue": 4,
                "timeout": 0.3,
            },
        ],
        breaker={"threshold": 2, "cooldown": 0.02},
    )
    replies = []
    for _ in range(requests):
        reply = gateway.chat(
            "word " * rng.choice([1, 1, 1, 150, 1000, 20_000, 50_000]),
            headers={"x-api-key": rng.choice(["high", "low"])},
            user=rng.choice(["ann", "bob", None]),
            stream=rng.random() < 0.5,
            n=rng.choice([1, 1, 1, 2]),
        )
        if rng.random() < 0.3:
            loop.call_later(0.005 + rng.random() * 0.05, reply.cancel)
        replies.append(reply)
        await asyncio.sleep(rng.random() * 0.01)
    results = await asyncio.gather(*replies, return_exceptions=True)
    await gateway.client.aclose()
    await gateway.settled()
    answered = [result for result in results if not isinstance(result, asyncio.CancelledError)]
    recorded = [record.id for record in gateway.records]
    assert len(set(recorded)) == len(recorded)
    assert {reply.headers["x-request-id"] for reply in answered} <= set(recorded)
    assert {record.outcome for record in gateway.records} >= {"good", "bad", "malformed"}


@pytest.mark.parametrize("seed", range(3))
async def test_every_counter_returns_to_zero_after_any_mix_of_endings(lab, seed):
    await run_mix(lab, seed, 200)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3, 23))
async def test_every_counter_returns_to_zero_after_many_long_mixes(lab, seed):
    await run_mix(lab, seed, 1500)
