import math

import pytest

from backstay.policy.capacity import Capacity
from backstay.records.engine import Description, Load


def capacity(configured=None, tokens=math.inf, **described):
    made = Capacity(configured, tokens, tokens_are_its_own=False)
    made.describe(Description((), **described))
    return made


def under_endless_demand(learner, true_slots, start_s, seconds):
    """The limit at each tenth of a second, with an engine that runs `true_slots` at once."""
    limits = []
    for step in range(seconds * 10):
        sent = learner.slots
        load = Load(min(sent, true_slots), max(0, sent - true_slots), 0.1)
        learner.observe(load, sent, 0, start_s + step / 10)
        limits.append(learner.slots)
    return limits


@pytest.mark.parametrize("true_slots", [1, 5, 16, 300])
def test_the_limit_settles_on_what_the_engine_runs_and_seldom_tries_more(true_slots):
    limits = under_endless_demand(capacity(), true_slots, 0, 120)[20:]
    assert (min(limits), max(limits)) == (true_slots, true_slots + 1)
    assert limits.count(true_slots) > 0.95 * len(limits)


def test_the_limit_follows_an_engine_that_shrinks_and_grows():
    learner = capacity()
    for period, true_slots in enumerate((64, 4, 200)):
        assert min(under_endless_demand(learner, true_slots, period * 60, 60)[-100:]) == true_slots


def test_requests_waiting_for_their_prefill_do_not_lower_the_limit():
    learner = capacity(slots=64)
    for running in range(1, 40):
        learner.observe(Load(running, 40 - running, 0.3), 40, 0, running * 0.3)
    assert learner.slots == 64


def test_a_limit_that_is_never_reached_does_not_grow():
    learner = capacity()
    for now in range(50):
        learner.observe(Load(2, 0, 0.1), 2, 0, now)
    assert learner.slots == 8


def test_full_kv_memory_stops_growth_and_a_queue_behind_it_cuts_at_once():
    learner = capacity()
    learner.observe(Load(8, 0, 0.93), 8, 0, 0)
    assert learner.slots == 8
    learner.observe(Load(5, 3, 0.99), 8, 0, 1)
    assert learner.slots == 5


def test_a_configured_number_is_kept():
    assert set(under_endless_demand(capacity(12), 3, 0, 10)) == {12}


def test_a_reported_number_is_a_ceiling_and_a_huge_one_is_not_believed():
    few, thousands = Capacity(None, 1, tokens_are_its_own=True), capacity()
    few.describe(Description((), slots=2))
    thousands.describe(Description((), slots=4096))
    assert (set(under_endless_demand(few, 99, 0, 5)), few.source) == ({2}, "reported")
    assert set(under_endless_demand(thousands, 20, 0, 10)[20:]) == {20, 21}


def test_an_engine_with_no_readings_is_learned_from_its_refusals():
    learner = capacity()
    learner.observe(Load(), 0, 0, 0)
    assert learner.slots == 256
    learner.note_busy(30, 1)
    assert learner.slots == 30


def test_shared_prefixes_raise_the_token_budget_up_to_the_configured_cap():
    for cap, expected in ((math.inf, 1800), (1200, 1200)):
        learner = capacity(tokens=cap, kv_tokens=1000)
        learner.observe(Load(0, 0, 0), 0, 0, 0)
        assert learner.tokens == 1000
        learner.observe(Load(4, 0, 0.5), 4, 1000, 1)
        assert learner.tokens == expected
