import pytest
from pytest import approx

from backstay.planning.checkpoint import lost_fraction, plan_checkpoint
from backstay.planning.spares import YEAR_S, plan_fleet, poisson_quantile
from backstay.planning.workload import Speed, plan_workload
from backstay.sim.traces import TraceRequest

HOUR_S = 3600


@pytest.mark.parametrize(
    ("gpus", "gpu_mtbf_s", "hours"),
    [
        (16_384, 50_000 * HOUR_S, 3.05),
        (100_000, 50_000 * HOUR_S, 0.5),
        (10_000, YEAR_S / 0.02, 43.8),
    ],
)
def test_a_fleet_fails_as_many_times_more_often_as_it_has_gpus(gpus, gpu_mtbf_s, hours):
    assert round(plan_fleet(gpus, gpu_mtbf_s, HOUR_S, 0.99).mtbf_s / HOUR_S, 2) == hours


@pytest.mark.parametrize(
    ("stall_s", "young_s", "daly_s", "lost"),
    [(300, 2546, 2350, 0.218), (60, 1138, 1099, 0.102), (10, 465, 458, 0.042)],
)
def test_checkpoints_at_three_hours_between_failures(stall_s, young_s, daly_s, lost):
    plan = plan_checkpoint(3 * HOUR_S, stall_s)
    assert (round(plan.young_interval_s), round(plan.interval_s)) == (young_s, daly_s)
    assert round(plan.lost_fraction, 3) == lost
    for factor in (0.95, 1.05):
        assert lost_fraction(plan.interval_s * factor, 3 * HOUR_S, stall_s) > plan.lost_fraction
    assert plan_checkpoint(3 * HOUR_S, stall_s, 600).lost_fraction > lost + 0.04


def test_a_stall_far_longer_than_the_time_between_failures_loses_everything():
    assert plan_checkpoint(1, 10_000).lost_fraction == 1


@pytest.mark.parametrize(
    ("mean", "share", "count"), [(0.001, 0.99, 0), (1, 0.99, 4), (10, 0.95, 15), (100, 0.99, 124)]
)
def test_spares_are_those_of_a_poisson_table(mean, share, count):
    assert plan_fleet(1000, 1000 * HOUR_S, mean * HOUR_S, share).spares == count


def test_the_approximation_for_large_fleets_meets_the_exact_count():
    assert poisson_quantile(10_000.001, 0.999) == poisson_quantile(10_000, 0.999)


@pytest.mark.parametrize(("slots", "prefill", "replicas"), [(4, 1e6, 5), (100, 400, 3)])
def test_a_steady_load_needs_replicas_for_its_slots_or_for_its_prompts(slots, prefill, replicas):
    # Ten a second hold 19 slots, and bring 1,000 prompt tokens a second.
    requests = [TraceRequest(i / 10, 100, 95) for i in range(3000)]
    plan = plan_workload(requests, Speed(slots, prefill, 0.02), 1, 0.99)
    assert (plan.replicas, plan.peak_tokens_per_second) == (replicas, approx(950))


def test_no_number_of_replicas_reads_a_long_prompt_sooner():
    requests = [TraceRequest(i, 10_000 if i < 2 else 10, 1) for i in range(10)]
    assert plan_workload(requests, Speed(4, 1000, 0.02), 1, 0.9).replicas is None
    assert plan_workload(requests, Speed(4, 1000, 0.02), 1, 0.8).on_time == approx(0.8)
