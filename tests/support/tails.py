"""Steady loads on the virtual clock, for what ejection and hedging do to the slowest answers."""

import asyncio
import math
import random

from backstay.sim.faults import Fault
from tests.support.virtual import run


class _Jitter(Fault):
    """First tokens are log-normal, with 5% over 1.8 times the median. `rate` take 5 s more."""

    def strikes(self, name):
        if name == "slow_first_token":
            self.delay_s = random.lognormvariate(math.log(0.197), 0.35)
            self.delay_s += 5 * (random.random() < self.rate)
        return name == "slow_first_token"


def percentile(values, share):
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * share / 100) - 1]


async def arrivals(lab, gateway, per_second, seconds, **fields):
    """Callers who arrive at random and do not wait for each other. Returns (when, reply) pairs."""
    sent, end_s = [], lab.now() + seconds
    while lab.now() < end_s:
        sent.append((lab.now(), gateway.chat(f"Question {random.random()}", **fields)))
        await asyncio.sleep(random.expovariate(per_second))
    return sent


async def durations(sent, after_s=0):
    replies = [(at_s, await reply) for at_s, reply in sent]
    assert {reply.status_code for _, reply in replies} == {200}
    return [reply.duration_s for at_s, reply in replies if at_s >= after_s]


def with_a_slow_replica(seed, *, engine="vllm", stream=True, ejects=True, hedges=True, seconds=30):
    """The p99 of whole answers on three healthy replicas, and from 5 s after one slows tenfold."""

    async def scenario(lab):
        sims = [await lab.sim(engine=engine) for _ in range(3)]
        gateway = await lab.gateway(
            *sims, ejection={"enabled": ejects}, hedging={"enabled": hedges}
        )
        healthy = await arrivals(lab, gateway, 12, seconds, stream=stream)
        slowed_s = lab.now()
        sims[0].set_fault("slow", factor=10)
        after = await arrivals(lab, gateway, 12, 5 + seconds, stream=stream)
        before = [sent for sent in healthy if sent[0] < slowed_s - 3]
        return (
            percentile(await durations(before), 99),
            percentile(await durations(after, slowed_s + 5), 99),
        )

    return run(scenario, seed)


def with_late_first_tokens(seed, requests, *, late_share, hedges=True, stream=True):
    """First-token times around a median of 200 ms, and the attempts added for each request."""

    async def scenario(lab):
        sims = [await lab.sim(token_gap_s=0.002, answer_tokens=2) for _ in range(3)]
        for sim in sims:
            sim._router.set_fault(_Jitter(rate=late_share))
        gateway = await lab.gateway(*sims, hedging={"enabled": hedges})
        sent = await arrivals(lab, gateway, 20, requests / 20, stream=stream, max_tokens=2)
        whole = await durations(sent)
        waits = [reply.first_token_s for _, reply in sent] if stream else whole
        return waits, sum(len(record.attempts) for record in gateway.records) / len(sent) - 1

    return run(scenario, seed)
