from collections import Counter

import pytest

from backstay.config.telemetry import Traces
from backstay.console.traces import MOST_BEHIND_S, Tracer
from backstay.records.problem import Problem
from backstay.records.request import AttemptRecord
from backstay.records.verdict import Verdict
from tests.storage.samples import record
from tests.support.collector import Collector, attributes

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
NOW = record().ended_s


@pytest.fixture
def collector():
    with Collector() as listening:
        yield listening


def send(collector, *records, **config):
    counts, tracer = Counter(), Tracer(Traces(endpoint=collector.url, **config))
    tracer.send(list(records), counts, NOW)
    tracer.close()
    return counts


def test_each_attempt_is_a_span_of_the_request_which_is_the_callers_child(collector):
    attempts = [
        AttemptRecord("a1", Verdict.BROKEN, 0.125, 0.25, 100, 7),
        AttemptRecord("a2", Verdict.OK, 0.5, 0.5, 107, 13),
    ]
    made = record("req_1", attempts=attempts, traceparent=f"00-{TRACE}-{CALLER}-01")
    assert send(collector, made, token="collector-token")["sent"] == 1
    first, second, whole = collector.spans
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert (whole.name, whole.kind) == ("chat m", whole.SPAN_KIND_SERVER)
    assert whole.parent_span_id.hex() == CALLER
    assert first.parent_span_id == second.parent_span_id == whole.span_id
    assert whole.start_time_unix_nano == 1_800_000_000 * 10**9
    assert first.start_time_unix_nano - whole.start_time_unix_nano == 125_000_000
    assert second.end_time_unix_nano == whole.end_time_unix_nano
    assert [span.status.code for span in collector.spans] == [first.status.STATUS_CODE_ERROR, 0, 0]
    assert attributes(second)["backstay.role"] == "failover"
    assert attributes(whole)["backstay.request_id"] == "req_1"
    assert attributes(whole)["gen_ai.usage.output_tokens"] == 20
    ((path, headers, _),) = collector.calls
    assert (path, headers["authorization"]) == ("/v1/traces", "Bearer collector-token")


@pytest.mark.parametrize(("sample", "traced"), [(0, {"yes"}), (1, {"yes", "own", "own too"})])
def test_the_callers_flag_outranks_the_configured_share(collector, sample, traced):
    flagged = [
        record(id, traceparent=f"00-{TRACE}-{CALLER}-{f}")
        for id, f in (("yes", "03"), ("no", "00"))
    ]
    send(collector, *flagged, record("own"), record("own too"), sample=sample)
    assert {attributes(span)["backstay.request_id"] for span in collector.spans} == traced
    assert len({span.trace_id for span in collector.spans}) == len(traced)


def test_a_refusal_is_one_failed_span(collector):
    send(collector, record(attempts=[], outcome="bad", reason="queue_full", status=429))
    (span,) = collector.spans
    assert attributes(span)["error.type"] == span.status.message == "queue_full"


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
def test_a_collector_that_takes_nothing_costs_only_the_traces(collector, fault):
    counts, tracer = Counter(), Tracer(Traces(endpoint=collector.url), export_s=0.1)
    collector.status = 401
    if fault == "hangs":
        collector.answering.clear()
    with pytest.raises(Problem, match="does not take them"):
        tracer.send([record(), record()], counts, NOW)
    tracer.close()
    assert +counts == {"dropped": 2}


def test_a_backlog_is_bounded_by_its_age(collector):
    with pytest.raises(Problem, match="behind"):
        send(collector, record("old", time_s=NOW - MOST_BEHIND_S - 2), record("new"))
    assert {attributes(span)["backstay.request_id"] for span in collector.spans} == {"new"}


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/traces", "/v1/traces/"])
def test_the_endpoint_may_have_its_path_or_not(tail):
    assert Traces(endpoint=f"http://127.0.0.1:1{tail}").endpoint == "http://127.0.0.1:1/v1/traces"
