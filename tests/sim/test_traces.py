import json
from pathlib import Path

import pytest

from backstay.records.problem import Problem
from backstay.sim import traces
from backstay.sim.traces import Trace, TraceRequest, read_trace, summarise

DATA = Path(__file__).parents[3] / "shared/data"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "trace").write_text(text)
        return read_trace(tmp_path / "trace", **options)

    return read


def mooncake(*rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return "\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows)


def test_azure_rows_are_sorted_and_start_at_zero(read):
    trace = read(AZURE + "2025-03-02 00:00:01.2500000,30,4\r\n2025-03-01 23:59:59.0000000,10,2\r\n")
    assert trace == Trace("azure", [TraceRequest(0, 10, 2), TraceRequest(2.25, 30, 4)])


def test_mooncake_times_are_milliseconds(read):
    trace = read(mooncake((500, 600, 5, [0, 1]), (2000, 20, 6, [0])))
    assert trace == Trace(
        "mooncake", [TraceRequest(0, 600, 5, (0, 1)), TraceRequest(1.5, 20, 6, (0,))]
    )


def test_a_limit_stops_the_reading_and_a_longer_trace_asks_for_one(read, monkeypatch):
    monkeypatch.setattr(traces, "MAX_REQUESTS", 2)
    text = AZURE + "2025-03-01,1,1\n" * 3
    assert len(read(text + "broken", limit=2).requests) == 2
    with pytest.raises(Problem, match=r"trace:4: .*--limit"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE, "no request"),
        (AZURE + "2025-03-01,-1,1", "trace:2: ContextTokens: -1 is out of range"),
        (AZURE + "2025-03-01,1,1e12", "trace:2: GeneratedTokens: .* out of range"),
        (mooncake((0, 64, 1, [1, 2, 3, 4])), "trace:1: hash_ids: 4 ids are too many"),
        (mooncake((1e300, 64, 1, [1])), "trace:1: timestamp: .* out of range"),
        ("a,b\n1,2", r"ContextTokens.*\(azure\).*hash_ids \(mooncake\)"),
    ],
)
def test_a_trace_that_makes_no_sense_is_refused(read, text, message):
    with pytest.raises(Problem, match=message):
        read(text)


def test_only_a_whole_repeated_prefix_is_reusable(read):
    rows = [(0, 600, 1, [1, 2]), (1000, 1024, 2, [1, 2]), (2000, 1024, 9, [3, 2])]
    summary = summarise(read(mooncake(*rows)))
    assert summary.reusable_share == pytest.approx(600 / 2648, abs=1e-4)
    assert (summary.duration_s, summary.output_tokens.p50, summary.output_tokens.max) == (2, 2, 9)


def test_a_cap_only_ever_shortens():
    assert TraceRequest(1, 900, 5, (7, 8)).capped(600, 50) == TraceRequest(1, 600, 5, (7, 8))
    assert TraceRequest(1, 900, 5).capped(None, 2) == TraceRequest(1, 900, 2)


@pytest.mark.skipif(not DATA.is_dir(), reason="the public traces are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "requests", "reusable_share"),
    [
        ("azure-llm-2023/AzureLLMInferenceTrace_conv.csv", 19_366, 0),
        ("mooncake/conversation_trace.jsonl", 12_031, 0.374),
    ],
)
def test_the_public_traces_give_their_known_figures(name, requests, reusable_share):
    summary = summarise(read_trace(DATA / name))
    assert (summary.requests, round(summary.reusable_share, 3)) == (requests, reusable_share)
