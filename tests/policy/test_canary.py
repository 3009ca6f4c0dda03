import random

import pytest

from backstay.policy.canary import Jury
from backstay.policy.canary_distance import DRIFT, GROSS, distance, is_degenerate
from backstay.policy.canary_watch import SUSPICION_S
from backstay.records.canary import Identity, Sample, Step, Window
from tests.support.scheduling import scheduler

SAME = Identity("vllm", "m")
GARBAGE = (Step("!", None),) * 6
SLIGHT, CLEAR, FAR = 0.05, 0.6, 3.0


def steps(by=0.0, text="abcdef"):
    return tuple(Step(token, -0.5 - by, {token: -0.5 - by, "z": -6.0}) for token in text)


def sample(answer, *, idle=True, run="1", identity=SAME, sent_s=0.0):
    return Sample(identity, run, answer, idle, sent_s)


class Trial:
    """Replicas a, b, c and so on. Each canary takes a second."""

    def __init__(self, count, *, settled=True):
        self.now = 0.0
        self.jury = Jury(scheduler(*[4] * count).replicas, 30, self.now)
        self.watches = {replica.name: watch for replica, watch in self.jury.watches.items()}
        if settled:
            self.answer(list(self.watches) * 2)

    def __getitem__(self, name):
        return self.watches[name]

    def answer(self, names, by=0.0, **options):
        for name in names:
            self.now += 1
            answer = by if isinstance(by, tuple) else steps(by)
            self[name].note_sent(self.now)
            self.jury.judge(self[name], sample(answer, sent_s=self.now, **options), self.now)
            self.jury.decide(self.now)

    @property
    def out(self):
        self.jury.decide(self.now)
        return "".join(name for name, watch in self.watches.items() if watch.replica.exclusions)

    @property
    def states(self):
        return [watch.state for watch in self.watches.values()]


def test_a_near_tie_that_falls_the_other_way_is_a_small_difference():
    one = (Step("a", -0.70, {"a": -0.70, "b": -0.75}), *steps(text="cde"))
    other = (Step("b", -0.68, {"b": -0.68, "a": -0.78}), *steps(text="xyw"))
    assert distance(sample(one), sample(other)) == pytest.approx(0.08)


def test_a_token_that_was_not_even_a_rival_or_a_null_logprob_is_gross():
    assert distance(sample(steps()), sample(steps(text="abXdef"))) > GROSS
    assert distance(sample(steps()), sample((Step("a", None),))) > GROSS


def test_repetition_is_degenerate_only_with_nulls_or_after_a_varied_baseline():
    repeating = sample(steps(text="aaaaaa"))
    assert is_degenerate(sample(GARBAGE), None) and is_degenerate(repeating, sample(steps()))
    assert not is_degenerate(repeating, None) and not is_degenerate(repeating, repeating)


def test_a_gross_difference_stops_traffic_at_once_and_is_confirmed_even_under_load():
    trial = Trial(3)
    good_s = trial["b"].good_s
    trial.answer("b", FAR, idle=False)
    assert (trial.out, trial["b"].state) == ("b", "suspect")
    trial.answer("b", FAR, idle=False)
    assert (trial["b"].state, trial["b"].quarantines) == ("wrong", 1)
    assert trial["b"].window == Window(good_s, trial.now)


def test_one_odd_answer_is_forgiven_by_the_next():
    trial = Trial(3)
    trial.answer("b", FAR)
    trial.answer("b")
    assert (trial.out, trial["b"].state, trial["b"].window) == ("", "good", None)


def test_a_slight_difference_passes_under_load_and_is_confirmed_when_idle():
    trial = Trial(3)
    exact_s = trial["a"].good_s
    trial.answer("aaaaa", SLIGHT, idle=False)
    assert (trial.out, trial["a"].state) == ("", "good")
    trial.answer("aa", SLIGHT)
    assert trial["a"].state == "suspect"
    trial.answer("a", SLIGHT)
    assert (trial.out, trial["a"].state, trial["a"].window.from_s) == ("a", "wrong", exact_s)


def test_more_than_drift_under_load_holds_traffic_until_an_idle_canary_decides():
    trial = Trial(3)
    trial.answer("aaabbb", CLEAR, idle=False)
    assert (trial.out, trial.states) == ("a", ["suspect", "suspect", "good"])
    trial.answer("b")
    trial.answer("aa", CLEAR)
    assert trial.states == ["wrong", "good", "good"]
    trial.answer("b", CLEAR, idle=False)
    assert trial["b"].state == "good"  # load is now known to do that to it


def test_a_suspicion_that_cannot_be_confirmed_lapses_and_is_not_acted_on_again_soon():
    trial = Trial(3)
    trial.answer("a", CLEAR, idle=False)
    trial.now += SUSPICION_S
    assert (trial.out, trial["a"].state) == ("", "unknown")
    trial.answer("a", CLEAR, idle=False)
    assert trial.out == ""
    trial.answer("a", FAR, idle=False)
    assert trial.out == "a"


def test_a_baseline_taken_under_unseen_load_gives_way():
    trial = Trial(2, settled=False)
    trial.answer("ab", SLIGHT)
    trial.answer("aaaaa")
    assert trial.states == ["good", "good"]


@pytest.mark.parametrize("seen", [True, False])
def test_drift_never_quarantines_whether_or_not_the_load_is_seen(seen):
    trial, rng = Trial(3), random.Random(1)
    for name in "abc" * 1000:
        busy = rng.random() < 0.8
        drifted = tuple(steps(rng.uniform(-0.1, 0.1) * busy, token)[0] for token in "abcdef")
        trial.answer(name, drifted, idle=not (busy and seen))
        assert "wrong" not in trial.states and not (seen and trial.out)


def test_the_last_replica_is_removed_only_for_degenerate_output():
    trial = Trial(1)
    trial.answer("aaa", FAR)
    assert (trial.out, trial["a"].state, trial["a"].window.until_s) == ("", "wrong", None)
    trial.answer("a", GARBAGE)
    assert trial.out == "a"


@pytest.mark.parametrize(("count", "out"), [(2, "a"), (3, "a"), (4, "ab"), (5, "ab")])
def test_no_more_than_half_are_removed(count, out):
    trial = Trial(count)
    for place, name in enumerate(trial.watches):
        trial.answer(name * 2, FAR + place)
    assert (trial.out, set(trial.states)) == (out, {"wrong"})


@pytest.mark.parametrize("loss", ["down", "excluded"])
def test_a_quarantined_replica_serves_again_while_it_is_the_last(loss):
    trial = Trial(2)
    trial.answer("aa", FAR)
    if loss == "down":
        trial["b"].replica.state = "down"
    else:
        trial["b"].replica.exclusions["drain"] = "asked"
    assert "a" not in trial.out and trial["a"].window.until_s is None
    trial["b"].replica.state, trial["b"].replica.exclusions = "ready", {}
    assert trial.out == "a"


def test_when_all_change_alike_none_is_removed_and_all_alert():
    trial = Trial(3)
    trial.answer("aabbcc", FAR)
    trial.answer("abc", FAR)
    assert (trial.out, set(trial.states)) == ("", {"good"})
    assert all("alike" in watch.alert for watch in trial.watches.values())


def test_a_change_at_a_restart_is_judged_by_the_majority():
    trial = Trial(3)
    trial.answer("aaa", SLIGHT, run="2")
    trial.answer("bb", CLEAR, run="2")
    assert (trial.out, trial.states, trial["a"].alert) == ("b", ["good", "wrong", "good"], "")


def test_a_change_at_a_restart_with_no_majority_alerts_and_removes_nothing():
    trial = Trial(2)
    trial.answer("aaa", FAR, run="2")
    assert trial.out == "" and "no majority" in trial["a"].alert


def test_a_rolling_restart_with_new_flags_ends_with_all_serving():
    trial = Trial(3)
    trial.answer("aabbaaacc", CLEAR, run="2")
    assert (trial.out, set(trial.states)) == ("", {"good"})


@pytest.mark.parametrize("order", ["abc", "bac", "bca"])
def test_a_replica_that_was_wrong_from_the_start_is_outvoted(order):
    trial = Trial(3, settled=False)
    for name in order * 3:
        trial.answer(name, FAR if name == "a" else 0)
    assert (trial.out, trial.states) == ("a", ["wrong", "good", "good"])
    assert (trial["a"].window.from_s, trial["a"].good_s) == (0, None)
    assert not any(watch.alert for watch in map(trial.__getitem__, "bc"))


def test_a_newcomer_on_other_hardware_alerts_and_stays():
    trial = Trial(3, settled=False)
    trial.answer("ab")
    trial.answer("ccc", CLEAR)
    assert DRIFT < CLEAR < GROSS and trial.out == "" and "unlike a peer" in trial["c"].alert


def test_a_new_identity_starts_a_new_baseline_and_has_no_peers():
    trial = Trial(3)
    trial.answer("aaa", FAR, identity=Identity("vllm", "m", version="2"))
    assert (trial.out, trial["a"].state, trial["a"].alert) == ("", "good", "")


def test_a_replica_returns_after_three_passes_in_a_row_or_one_after_a_restart():
    trial = Trial(4)
    trial.answer("aabb", FAR)
    trial.answer("aa")
    trial.answer("a", FAR)
    trial.answer("aa")
    assert trial.out == "ab"
    trial.answer("a")
    trial.answer("b", run="2")
    assert trial.out == "" and trial["a"].window.until_s < trial["a"].good_s


def test_a_restart_that_mends_nothing_does_not_bring_it_back():
    trial = Trial(2)
    trial.answer("aa", FAR)
    trial.answer("aaaa", FAR + SLIGHT, run="2")
    assert trial.out == "a"


def test_no_answer_neither_condemns_nor_clears():
    trial = Trial(3)
    trial.answer("aa", FAR)
    for name in "ab" * 10:
        trial[name].miss("no answer", trial.now)
    assert (trial.out, trial.states) == ("a", ["wrong", "unknown", "good"])


@pytest.mark.parametrize(("slots", "times"), [(0, [0, 23, 53, 83]), (1, [0, 30, 60, 90])])
def test_a_canary_takes_a_gap_and_is_on_time_without_one(slots, times):
    watch, sent = Trial(1, settled=False)["a"], []
    watch.replica.slots = slots
    for now in range(100):
        if watch.is_due(now):
            watch.note_sent(now)
            sent.append(now)
    assert sent == times


def test_asking_again_and_again_sends_one_a_second():
    watch = Trial(1, settled=False)["a"]
    watch.note_sent(0)
    watch.ask_now()
    assert not watch.is_due(0.5) and watch.is_due(1)
