import pytest

from backstay.policy.breaker import EVERYBODY, Breaker

ANN, BOB, OTHER = ("t", "ann"), ("t", "bob"), ("u", "ann")


@pytest.fixture
def probed():
    """Threshold 2, cool-down 5 s, failures at 0 and 1, and a probe let in at 6."""
    breaker = Breaker(2, 5)
    breaker.fail("first", EVERYBODY, 0)
    assert breaker.allows(ANN, 0.5)
    breaker.fail("second", EVERYBODY, 1)
    assert [breaker.allows(ANN, now) for now in (2, 5.999, 6)] == [False, False, True]
    breaker.enter("probe", ANN)
    assert not breaker.allows(BOB, 60)
    return breaker


def test_a_probes_success_closes_the_breaker_and_clears_the_count(probed):
    probed.succeed("probe")
    probed.fail("next", EVERYBODY, 7)
    assert (probed.state, probed.allows(ANN, 7)) == ("closed", True)


def test_a_probes_failure_opens_it_again(probed):
    probed.fail("probe", EVERYBODY, 7)
    assert [probed.allows(ANN, now) for now in (11.999, 12)] == [False, True]


def test_a_cancelled_probe_frees_its_place(probed):
    probed.leave("someone else")
    assert not probed.allows(ANN, 7)
    probed.leave("probe")
    assert (probed.state, probed.allows(ANN, 7)) == ("open", True)


def test_requests_from_before_it_opened_do_not_decide_the_probe(probed):
    probed.succeed("old")
    probed.fail("older", EVERYBODY, 7)
    assert probed.state == "probing"


def test_only_consecutive_failures_count():
    breaker = Breaker(2, 5)
    for now in range(5):
        breaker.fail("bad", EVERYBODY, now)
        breaker.succeed("good")
    assert breaker.state == "closed"


def test_it_opens_for_as_many_callers_as_have_seen_it_fail():
    breaker = Breaker(2, 5)
    allowed = []
    for culprit in (ANN, ANN, BOB, OTHER):
        breaker.fail(object(), culprit, 0)
        allowed.append([caller for caller in (ANN, BOB, OTHER) if breaker.allows(caller, 1)])
    assert allowed == [[ANN, BOB, OTHER], [BOB, OTHER], [OTHER], []]
