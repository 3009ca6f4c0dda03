from backstay.config.schema import Hedging
from backstay.policy.hedging import HedgePolicy, size_of


def size(prompt_tokens, model="m"):
    return size_of(model, "chat", prompt_tokens, 0)


def knowing(waits, prompt_tokens=100):
    policy = HedgePolicy()
    for waited_s in waits:
        policy.note(size(prompt_tokens), waited_s)
    return policy


def test_late_is_past_both_the_percentile_and_twice_the_median():
    assert knowing([0.2] * 100).late_s(size(100), Hedging()) == 0.4
    assert knowing([0.2] * 95 + [3] * 5).late_s(size(100), Hedging()) == 3
    assert knowing([0.2] * 99 + [3]).late_s(size(100), Hedging()) == 0.4


def test_a_prompt_is_not_judged_by_smaller_ones_or_by_another_model():
    policy = knowing([0.2] * 100, prompt_tokens=1000)
    assert policy.late_s(size(100), Hedging()) == 0.4
    assert policy.late_s(size(5000), Hedging()) is None
    assert policy.late_s(size(1000, "other"), Hedging()) is None
    assert knowing([0.2] * 49).late_s(size(100), Hedging()) is None


def test_a_long_calm_saves_only_a_few_hedges():
    policy, hedges = HedgePolicy(), 0
    while policy.can_afford(1_000_000, Hedging()):
        policy.spend()
        hedges += 1
    assert hedges == 10
    assert not HedgePolicy().can_afford(1_000_000, Hedging(budget=0))
