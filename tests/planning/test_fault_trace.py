import json
from pathlib import Path

import pytest
from pytest import approx

from backstay.planning.availability import estimate
from backstay.planning.fault_trace import read_fault_trace, summarise
from backstay.records.problem import Problem
from tests.planning.samples import members_of

ROOT = Path(__file__).parents[2]
REAL = ROOT.parent / "shared/data/infinitehbd/fault_trace.json"
COLUMNS = "node_id", "event_time", "event_type"
# a is down from 1 to 4 with two faults, and b from 8 to the end.
EVENTS = [("a", 1, "start"), ("a", 2, "start"), ("a", 3, "end"), ("b", 8, "start")]
EVENTS += [("a", 4, "end"), ("c", 10, "end"), ("c", 10, "start")]
ROWS = [(node, day, f"fault_{kind}") for node, day, kind in EVENTS]
ITEMS = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ITEMS),
        json.dumps(ITEMS, indent=2),
        json.dumps([item | {"event_time": str(item["event_time"])} for item in ITEMS]),
        "\n".join(map(json.dumps, ITEMS)),
        "\r\n".join(";".join(map(str, row)) for row in [COLUMNS, *ROWS]),
    ],
)
def test_overlapping_faults_count_once_and_an_open_one_lasts_to_the_end(tmp_path, text):
    (path := tmp_path / "trace").write_text(text)
    found = summarise(read_fault_trace(path, 5))
    assert (found.faults, found.nodes_failed, found.node_time_down) == (4, 3, approx(0.1))
    assert found.node_time_lost == approx(0.12)


def test_dated_faults_run_from_the_first_to_the_last():
    found = summarise(read_fault_trace(ROOT / "examples/faults.csv"))
    assert (found.duration_s, found.node_time_lost) == (50 * 86400, approx(5 / 200))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[]", "no fault"),
        ("[\n1]", "event 1: there is no node_id"),
        ("[{", "the JSON breaks"),
        (json.dumps([ITEMS[2]]), "has not started"),
        (json.dumps([ITEMS[0] | {"event_time": 1.8e9}]), "write days"),
        (json.dumps([ITEMS[0] | {"event_type": "down"}]), "fault_start"),
        ("node,start,end\na,2026-01-02,2026-01-01", ":2: end: this is before the start"),
        ("node,start,end\n,2026-01-02,2026-01-03", ":2: node"),
        (json.dumps(ITEMS), "names 3 nodes"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, text, words):
    (path := tmp_path / "trace").write_text(text)
    with pytest.raises(Problem, match=words):
        read_fault_trace(path, 2)


@pytest.mark.skipif(not REAL.exists(), reason="InfiniteHBD's trace is not here")
def test_replaying_infinitehbd_loses_its_published_share_of_node_time():
    trace = read_fault_trace(REAL, 400)
    found = summarise(trace)
    assert (found.faults, found.nodes_failed) == (584, 231)
    assert (f"{found.node_time_lost:.2%}", round(found.faults_per_node_year, 2)) == ("2.32%", 1.53)
    one_node = estimate(members_of("eu/a/1"), 100, [], trace)
    assert one_node.low < 1 - found.node_time_down < one_node.high
