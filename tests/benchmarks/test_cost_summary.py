"""The cost benchmark's arithmetic, and what its table admits to."""

import pytest

from benchmarks.cost.measurement import Measurement
from benchmarks.cost.report import Report, markdown, this_machine
from benchmarks.cost.runs import rotated
from benchmarks.cost.summary import Figure, summarise


def run(backstay, smg, vllm_router, scenario="1kb"):
    values = {
        "backstay": {"backstay": backstay, "backstay-total": 2 * backstay},
        "smg": {"smg": smg},
        "vllm-router": {"vllm-router": vllm_router},
    }
    return {name: {scenario: Measurement(rows, served_share=1)} for name, rows in values.items()}


def table(runs):
    return markdown(Report(this_machine(pinned=True), {}, [], 3, summarise(runs), runs))


def test_each_ratio_is_to_the_cheaper_router_of_its_own_run():
    runs = [run(100, 300, 200), run(300, 100, 400), run(120, 160, 150)]
    summary = summarise(runs)
    assert summary.figures["backstay"]["1kb"] == Figure(120, 100, 300, 3, 3, 0)
    assert summary.ratios["backstay"]["1kb"] == Figure(0.8, 0.5, 3.0, 3, 3, 0)
    assert summary.ratios["backstay-total"]["1kb"].median == 1.6
    assert "| 0.80x (0.50 to 3.00) | 1.0x | met |" in table(runs)


@pytest.mark.parametrize(
    ("scenario", "cost", "status"),
    [
        ("1kb", 50, "met"),
        ("1kb", 51, "missed"),
        ("events", 60, "met"),
        ("events", 61, "missed"),
        ("memory", 100, "met"),
        ("memory", 101, "missed"),
    ],
)
def test_each_scenario_is_held_to_its_own_target(scenario, cost, status):
    (goal,) = summarise([run(cost, 80, 50, scenario)]).goals
    assert goal.status == status


@pytest.mark.parametrize("name", ["backstay", "vllm-router"])
def test_a_run_with_an_error_is_left_out_named_and_proves_no_target(name):
    runs = [run(100, 300, 200), run(1, 300, 2)]
    runs[1][name]["1kb"].fail("status 503")
    summary = summarise(runs)
    assert summary.figures[name]["1kb"].low >= 100
    assert summary.ratios["backstay"]["1kb"].counted == 1
    assert summary.goals[0].status == "not shown"
    assert "1 of 2 runs failed" in table(runs)
    assert "status 503" in table(runs)


def test_a_run_that_fell_behind_is_marked_and_proves_no_target():
    runs = [run(100, 300, 200)]
    runs[0]["backstay"]["1kb"].served_share = 0.6
    assert summarise(runs).goals[0].status == "not shown"
    assert "60% of the load" in table(runs)


def test_each_gateway_takes_a_turn_at_going_first():
    assert ["".join(rotated(list("abc"), run)) for run in range(4)] == ["abc", "bca", "cab", "abc"]
