"""A fleet of simulated replicas, of which the one that gets a request breaks it."""

import asyncio

from tests.support.gateway import until

ENGINES = ("vllm", "sglang", "llamacpp")
NO_BREAKER = {"threshold": 10**6}


async def fleet(lab, engine="vllm", count=2, config=None, **settings):
    settings = {"token_gap_s": 0, "answer_tokens": 40, "reasoning_tokens": 12, **settings}
    sims = [await lab.sim(engine=engine, **settings) for _ in range(count)]
    return sims, await lab.gateway(*sims, breaker=NO_BREAKER, **(config or {}))


async def break_once(sims, ask, fault="cut", after=5):
    """What `ask()` gives. Whichever replica gets its request breaks it, and the rest are sound."""
    for sim in sims:
        sim.set_fault("livelock")
    before = [sim.stats().requests for sim in sims]
    reply = asyncio.ensure_future(ask())
    struck = await until(
        lambda: [s for s, n in zip(sims, before, strict=True) if s.stats().requests > n]
    )
    for sim in sims:
        sim.clear_fault()
    struck[0].set_fault(fault, after_tokens=after, count=1)
    return await reply
