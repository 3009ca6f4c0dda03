"""The planner's verdict, against the real gateway losing the layout's domains under load."""

import asyncio
import random

import pytest

from backstay.planning.layout import KINDS
from tests.planning.samples import config_of, plan, random_replicas
from tests.support.drills import drilled
from tests.support.gateway import events
from tests.support.virtual import run

ANSWER_TOKENS = 10
GAP_S = 0.1
RATE = 10  # of a replica with one slot and that gap; one twice as quick makes 20
LOAD_S, PATIENCE_S = 45, 6


def callers_are_served(replicas, lost, load):
    async def scenario(lab):
        sims = [
            await lab.sim(
                slots=1,
                answer_tokens=ANSWER_TOKENS,
                token_gap_s=GAP_S * RATE / own["tokens_per_second"],
            )
            for own in replicas
        ]
        placed = [own | {"url": sim.url} for own, sim in zip(replicas, sims, strict=True)]
        gateway = await lab.gateway(
            *placed, each={"max_concurrency": 1}, limits={"request_timeout": PATIENCE_S}
        )
        replies, gap_s = [], ANSWER_TOKENS / load
        for i in range(round(LOAD_S / gap_s)):
            replies.append(gateway.chat(f"Question {i}", stream=True))
            await asyncio.sleep(gap_s)
            for number in lost if i == 2 else ():
                await sims[number].kill()
        replies = [await reply for reply in replies]
        return all(reply.status_code == 200 and events(reply)[-1] == "[DONE]" for reply in replies)

    return run(scenario)


def domains(replicas, kind):
    keys = KINDS[KINDS.index(kind) :]
    found = {}
    for number, own in enumerate(replicas):
        found.setdefault(tuple(own[key] for key in keys), []).append(number)
    return found.values()


def layout(seed):
    draw = random.Random(seed)
    replicas = random_replicas(draw, 5, (RATE, 2 * RATE))
    # Well away from any sum of capacities, since a slight shortfall takes long to show.
    return replicas, draw.choice((7, 15, 25))


def compare_with_drills(seed):
    replicas, load = layout(seed)
    # A drill's engines are all as quick, so there a replica's capacity is its slots.
    config = config_of(
        *(r | {"max_concurrency": round(r["tokens_per_second"] / 5)} for r in replicas)
    )
    options = {"load": load / 5, "recover_within_s": 20, "seed": seed}
    passed = {kind: bool(drilled(f"{kind}-loss", config, **options).passed) for kind in KINDS}
    assert plan(config, load).survives == passed, (seed, replicas, load)
    return passed


def test_the_planner_agrees_with_drills_of_random_layouts():
    verdicts = {pair for seed in range(6) for pair in compare_with_drills(seed).items()}
    assert len(verdicts) == 6  # each kind of loss was both survived and not


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6, 60))
def test_the_planner_agrees_with_drills_of_many_layouts(seed):
    compare_with_drills(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12))
def test_it_agrees_when_replicas_differ_in_speed_and_every_domain_is_lost_in_turn(seed):
    replicas, load = layout(seed)
    served = {
        kind: all(callers_are_served(replicas, lost, load) for lost in domains(replicas, kind))
        for kind in KINDS
    }
    assert plan(config_of(*replicas), load).survives == served
