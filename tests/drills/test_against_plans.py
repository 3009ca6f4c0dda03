"""`plan tiers` against `drill` itself, where a slot stands for 44 tokens a second."""

import random

import pytest

from backstay.drills.callers import ANSWER_TOKENS
from tests.planning.samples import config_of, plan, random_replicas
from tests.support.drills import drilled


def compare(seed):
    draw = random.Random(seed)
    replicas = random_replicas(draw, 5, (2 * ANSWER_TOKENS, 4 * ANSWER_TOKENS))
    slots = [{"max_concurrency": own["tokens_per_second"] // ANSWER_TOKENS} for own in replicas]
    config = config_of(*(own | more for own, more in zip(replicas, slots, strict=True)))
    # Between the sums of capacities, since a slight shortfall takes long to show.
    load = draw.choice((1, 3, 5))
    found = {
        kind: drilled(f"{kind}-loss", config, load=load, recover_within_s=30, seed=seed).passed
        for kind in ("node", "zone", "region")
    }
    survives = {kind: passed is True for kind, passed in found.items()}
    assert plan(config, load * ANSWER_TOKENS).survives == survives, (replicas, load)
    return found.values()


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_planner_agrees_with_the_drills_of_random_layouts():
    assert {passed for seed in range(20) for passed in compare(seed)} == {True, False, None}
