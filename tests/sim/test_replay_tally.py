import random

from backstay.sim.replay_tally import MAX_CODES, Durations, Tally


def test_percentiles_are_at_most_one_percent_too_high():
    rng = random.Random(1)
    samples = sorted(rng.lognormvariate(0, 2) for _ in range(1000))
    durations = Durations()
    for sample in samples:
        durations.add(sample)
    found = durations.percentiles()
    for value, rank in [(found.p50, 500), (found.p90, 900), (found.p99, 990), (found.max, 1000)]:
        assert 0.9999 <= value / samples[rank - 1] <= 1.0101


def test_what_was_never_seen_is_unknown_and_not_zero():
    tally = Tally()
    assert (tally.report().total_s.p50, tally.report().input_tokens) == (None, None)
    tally.add_usage(10, 1, None)
    assert tally.report().cached_share is None
    tally.add_usage(30, 1, 10)
    assert tally.report().cached_share == 0.25


def test_a_server_cannot_grow_the_list_of_codes():
    tally = Tally()
    for number in range(1000):
        tally.add_refusal(f"code{number}")
    assert (len(tally.refused), tally.refused.total()) == (MAX_CODES + 1, 1000)
