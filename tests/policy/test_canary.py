import random

import pytest

from backstay.policy import routing
from backstay.policy.canary import Jury
from backstay.policy.canary_distance import DRIFT, GROSS, distance, is_degenerate
from backstay.policy.canary_idling import SHARE, UNSURE, UNSURE_IF_CROWDED
from backstay.policy.canary_watch import SUSPICION_S
from backstay.records.canary import Identity, Sample, Step, Window
from tests.support.scheduling import scheduler, ticket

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
        return self.excluded("canary")

    @property
    def idling(self):
        return self.excluded("idle_check")

    def excluded(self, source):
        self.jury.decide(self.now)
        return "".join(name for name, w in self.watches.items() if source in w.replica.exclusions)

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


@pytest.mark.parametrize("loss", ["down", "silent", "excluded"])
def test_a_quarantined_replica_serves_again_while_it_is_the_last(loss):
    trial = Trial(2)
    trial.answer("aa", FAR)
    if loss != "excluded":
        trial["b"].replica.state = loss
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


def test_a_drained_peer_does_not_keep_a_wrong_replica_in_service():
    trial = Trial(3)
    trial["c"].replica.exclusions["drain"] = "asked"
    trial.answer("aa", FAR)
    assert trial.out == "a"


def test_a_change_long_after_a_restart_under_load_is_not_put_down_to_the_restart():
    trial = Trial(2)
    trial.answer("aaa", SLIGHT, idle=False, run="2")
    trial.answer("aa", FAR, idle=False, run="2")
    assert (trial.out, trial["a"].state) == ("a", "wrong")


def test_two_replicas_that_go_slightly_wrong_in_different_ways_are_not_pardoned():
    trial = Trial(2)
    trial.answer("aaa", SLIGHT)
    trial.answer("bbb", 0.25)
    assert trial.states == ["wrong", "wrong"]


def test_a_change_to_all_is_pardoned_although_only_one_could_be_let_fall_idle():
    trial = Trial(3)
    trial.answer("abc", CLEAR, idle=False)
    trial.answer("aa", CLEAR)
    assert (trial.out, set(trial.states), trial["b"].noise) == ("", {"good"}, DRIFT)


@pytest.mark.parametrize("end", ["restart", "silence"])
def test_a_gross_difference_that_no_canary_took_back_leaves_a_window(end):
    trial = Trial(3)
    good_s = trial["a"].good_s
    trial.answer("a", FAR)
    if end == "restart":
        trial.answer("a", run="2")
    else:
        trial.now += SUSPICION_S
    assert (trial.out, trial["a"].window) == ("", Window(good_s, trial.now))
    assert "no second canary" in trial["a"].charge[1]


def never_idle(trial, moved, *, drain_s, seconds):
    """Each is idle only once it has been held for `drain_s`. Returns the seconds held, by name."""
    rng, held, total = random.Random(2), dict.fromkeys(trial.watches, 0), {}
    for _ in range(seconds):
        trial.now += 1
        for name, watch in trial.watches.items():
            held[name] = held[name] + 1 if watch.replica.exclusions else 0
            total[name] = total.get(name, 0) + bool(held[name])
            busy = watch.replica.slots = held[name] < drain_s
            if watch.is_due(trial.now):
                by = moved.get(name, 0)
                answer = tuple(steps(by + rng.uniform(-0.1, 0.1) * busy, t)[0] for t in "abcdef")
                watch.note_sent(trial.now)
                trial.jury.judge(watch, sample(answer, idle=not busy, sent_s=trial.now), trial.now)
        trial.jury.decide(trial.now)
    return total


def test_a_slight_difference_is_confirmed_on_a_replica_that_is_never_idle():
    trial = Trial(3)
    exact_s = trial["c"].good_s
    never_idle(trial, {"c": SLIGHT}, drain_s=10, seconds=300)
    assert (trial.out, trial.states) == ("c", ["good", "good", "wrong"])
    assert trial["c"].window.from_s == exact_s


@pytest.mark.parametrize(("by", "seconds"), [(SLIGHT, 42_000), (CLEAR, 2_500)])
def test_a_difference_is_confirmed_in_the_end_where_answers_outlast_the_first_wait(by, seconds):
    trial = Trial(3)
    never_idle(trial, {"a": by}, drain_s=90, seconds=seconds)
    assert trial.states == ["wrong", "good", "good"]


def test_healthy_replicas_that_are_never_idle_get_a_firm_baseline_for_a_small_share_of_time():
    trial, seconds = Trial(3, settled=False), 30_000
    held = never_idle(trial, {}, drain_s=10, seconds=seconds)
    for name, watch in trial.watches.items():
        assert (watch.state, watch.is_firm, watch.window) == ("good", True, None)
        assert watch.idle_check.count > 2 and held[name] <= seconds * SHARE + 12


def test_one_replica_is_idled_at_a_time_and_only_while_half_serve():
    trial = Trial(3)
    trial.answer("abc" * UNSURE, SLIGHT, idle=False)
    assert trial.idling == "a"
    trial["b"].replica.exclusions["stall"] = "it hangs"
    assert trial.idling + trial.idling == ""


def test_one_of_a_pair_is_idled_and_serves_the_moment_that_the_other_cannot():
    trial = Trial(2)
    trial.answer("a" * UNSURE, SLIGHT, idle=False)
    a, b = trial.jury.watches
    assert trial.idling == "a" and routing.able([a, b], ticket(), 0) == [b]
    assert routing.choose([a, b], ticket(avoid=(b,)), 0, 0) is a


def test_an_idle_check_waits_longer_while_requests_queue():
    trial = Trial(3)
    for count in range(1, UNSURE_IF_CROWDED + 1):
        trial.jury.judge(trial["a"], sample(steps(SLIGHT), idle=False), trial.now)
        assert bool(trial.jury.decide(trial.now, is_crowded=True)) == (count == UNSURE_IF_CROWDED)


def test_a_replica_whose_busy_answers_are_exact_is_never_idled():
    trial = Trial(3)
    trial.answer("a" * 100, idle=False)
    assert trial["a"].idle_check.count == 0


def test_endless_odd_answers_add_three_canaries_and_then_one_in_ten_intervals():
    watch, sent = Trial(1, settled=False)["a"], 0
    watch.replica.slots = 1
    for now in range(30 * 100):
        watch.note_odd_answer(now)
        if watch.is_due(now):
            watch.note_sent(now)
            sent += 1
    assert 100 < sent <= 100 + 3 + 10 and watch.prompted == 12


def test_a_wrong_replica_goes_out_although_a_slow_one_is_out_already():
    trial = Trial(3)
    trial["b"].replica.exclusions["slow"] = "it is slow"
    trial.answer("aaa", FAR)
    assert "canary" in trial["a"].replica.exclusions
