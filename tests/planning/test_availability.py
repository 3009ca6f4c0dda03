from math import comb

import pytest
from pytest import approx

from backstay.planning import availability
from backstay.planning.availability import estimate
from backstay.planning.fault_trace import FaultTrace
from backstay.planning.tiers import FailureRate
from tests.planning.samples import members_of

DAY_S = 86400
FOUR = members_of("eu/a/1", "eu/a/2", "eu/b/3", "eu/b/4")
NODES = FailureRate("node", 90 * DAY_S, 10 * DAY_S)  # each is up nine tenths of the time


def at_least(needed, count, up):
    return sum(comb(count, k) * up**k * (1 - up) ** (count - k) for k in range(needed, count + 1))


def assert_near(found, exact):
    assert found.availability == approx(exact, abs=found.high - found.low)
    assert found.high - found.low < (1 - exact) / 2  # or any answer would be near


@pytest.mark.parametrize("needed", [1, 2, 3, 4])
def test_independent_nodes_match_the_binomial(needed):
    assert_near(estimate(FOUR, 100 * needed, [NODES]), at_least(needed, 4, 0.9))


def test_zones_and_regions_take_their_replicas_together():
    rates = [NODES, FailureRate("zone", 95 * DAY_S, 5 * DAY_S), FailureRate("region", 99e5, 1e5)]
    exact = 0.95**2 * at_least(2, 4, 0.9) + 2 * 0.95 * 0.05 * 0.9**2
    assert_near(estimate(FOUR, 200, rates), 0.99 * exact)


def test_replicas_on_one_node_are_no_better_than_the_node():
    found = estimate(members_of("eu/a/1", "eu/a/1"), 100, [NODES])
    assert_near(found, 0.9)
    assert found.outages_per_year == approx(3.65, rel=0.03)


def test_the_interval_holds_the_true_value_about_19_times_in_20(monkeypatch):
    monkeypatch.setattr(availability, "_LOSSES_PER_RUN", 10)
    found = [estimate(FOUR, 300, [NODES], seed=seed) for seed in range(100)]
    assert 88 <= sum(own.low <= at_least(3, 4, 0.9) <= own.high for own in found) < 100
    assert estimate(FOUR, 300, [NODES], seed=0) == found[0] != found[1]


def test_seeing_no_outage_is_not_certainty():
    found = estimate(FOUR, 100, [FailureRate("node", 1000 * DAY_S, DAY_S)])
    assert found.low < found.availability == 1


def test_a_fleet_too_small_for_its_load_is_never_available():
    assert estimate(FOUR, 401, [NODES]).high == 0


def test_faults_that_came_together_in_a_trace_still_do():
    together = FaultTrace([[(0, 10)]] * 4, 4, 4, 100)
    apart = FaultTrace([[(10 * i, 10 * i + 10)] for i in range(4)], 4, 4, 100)
    assert estimate(FOUR, 300, [], together).availability == approx(0.9)
    assert estimate(FOUR, 300, [], apart).availability == 1
