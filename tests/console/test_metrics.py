import asyncio
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from backstay.console import metrics
from backstay.console import tally as limits
from backstay.console.metrics import Scrape
from backstay.console.tally import Tally
from backstay.records.canary import CanaryStatus
from backstay.records.engine import Load
from backstay.records.request import AttemptRecord
from backstay.records.status import ModelDemand
from backstay.records.verdict import Verdict
from tests.console.samples import gateway_status, replica_status
from tests.storage.samples import record

CHAT = ("chat", "backstay", "m", "short")


def tallied(*records):
    tally = Tally()
    tally.add(list(records))
    return tally


def scrape(tally=None, gateway=None):
    """Each sample's value, by its name and its label values in the order of their names."""
    text = generate_latest(Scrape(tally, gateway, 0)).decode()
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def refused(**changes):
    return record(
        outcome="bad", reason="input_too_long", attempts=[], first_token_s=None, **changes
    )


def test_requests_attempts_and_tokens_add_up_over_batches():
    retried = [AttemptRecord("a2", Verdict.BROKEN), AttemptRecord("a1", Verdict.OK)]
    tally = tallied(record(), refused(input_tokens=120_000, output_tokens=0))
    tally.add([record(attempts=retried, observed=["rate"])])
    got = scrape(tally)
    assert got["backstay_requests_total", "short", "m", "good", "", "acme"] == 2
    assert got["backstay_requests_total", "short", "m", "bad", "input_too_long", "acme"] == 1
    assert got["backstay_attempts_total", "a1", "ok"] == 2
    assert got["backstay_attempts_total", "a2", "broken"] == 1
    assert got["backstay_observed_total", "rate", "acme"] == 1
    assert got["backstay_input_tokens_total", "m", "acme"] == 200
    assert got["backstay_output_tokens_total", "m", "acme"] == 40
    assert got["backstay_prompt_tokens_sum", "m"] == 120_200
    assert got["backstay_queue_seconds_count", "short"] == 2


def test_a_value_on_a_bound_counts_in_that_bucket():
    got = scrape(tallied(*(record(first_token_s=s) for s in (0.1, 0.11, 9999))))
    name = "gen_ai_server_time_to_first_token_seconds_bucket"
    counts = [got[name, *CHAT, le] for le in ("0.08", "0.1", "0.25", "300.0", "+Inf")]
    assert counts == [0, 1, 2, 2, 3]


def test_only_good_streams_have_a_first_token_time():
    got = scrape(tallied(record(first_token_s=None), record(outcome="bad", reason="timeout")))
    assert not [key for key in got if "first_token" in key[0]]
    assert got["gen_ai_server_request_duration_seconds_count", "timeout", *CHAT] == 1


def test_endless_names_make_a_bounded_number_of_series_and_lose_no_count():
    names = [str(n) for n in range(2 * limits.MAX_SERIES)]
    tally = tallied(
        *(
            record(model=n, lane=n, reason=n, observed=[n], attempts=[AttemptRecord(n, Verdict.OK)])
            for n in names
        )
    )
    assert len(tally.rows) <= limits.MAX_SERIES + limits.MAX_REASONS + 1
    assert len(tally.attempts) == len(tally.observed) == limits.MAX_SERIES + 1
    assert len(tally.duration.by_labels) == limits.MAX_HISTOGRAMS + 1
    assert tally.totals().requests == tally.attempts.total() == len(names)
    assert sum(sum(one.counts) for one in tally.duration.by_labels.values()) == len(names)


def test_a_missing_reading_is_absent_and_a_zero_is_zero():
    unpolled = replica_status("a2", state="unknown", load=Load())
    got = scrape(gateway=gateway_status(replicas=[replica_status(), unpolled]))
    assert got["backstay_replica_engine_waiting", "a1"] == 0
    assert got["backstay_replica_ready", "a1"] == 1
    assert got["backstay_replica_breaker", "a1", "closed"] == 1
    assert got["backstay_replica_breaker", "a1", "open"] == 0
    assert ("backstay_replica_engine_kv_use_ratio", "a1") not in got
    assert ("backstay_replica_engine_waiting", "a2") not in got
    assert ("backstay_replica_ready", "a2") not in got
    assert ("backstay_lane_max_running", "short") not in got


def test_canaries_are_counted_and_a_replica_never_seen_good_has_no_time():
    canary = CanaryStatus("wrong", "why", None, 7, 2, 1, 3.0, None, None)
    replicas = [replica_status(canary=canary), replica_status("a2")]
    got = scrape(gateway=gateway_status(replicas=replicas))
    assert got["backstay_replica_canary", "a1", "wrong"] == 1
    assert got["backstay_canaries_total", "a1", "unanswered"] == 2
    assert got["backstay_canary_quarantines_total", "a1"] == 1
    assert ("backstay_replica_canary_last_good_time_seconds", "a1") not in got
    assert ("backstay_replica_canary", "a2", "good") not in got


def test_a_silent_gateway_has_no_gauge_but_up():
    got = scrape()
    assert got["backstay_gateway_up",] == 0
    assert {key[0] for key in got} == {"backstay_gateway_up", "backstay_build_info"}


def test_a_name_with_quotes_and_newlines_stays_one_label():
    name = 'x"} 1\nforged{a="\\'
    assert scrape(tallied(record(model=name)))["backstay_output_tokens_total", name, "acme"] == 20


def test_the_manual_lists_exactly_the_metrics_that_exist():
    text = generate_latest(Scrape(Tally(), gateway_status(), 0)).decode()
    manual = (Path(__file__).parents[2] / "docs" / "observability.md").read_text()
    table = manual.partition("## Metrics")[2].partition("\n## ")[0]
    listed = re.findall(r"`((?:backstay|gen_ai_server)_\w+)`", table)
    assert set(listed) == set(re.findall(r"# TYPE (\w+)", text))


def tried(*attempts, **changes):
    return record(attempts=[AttemptRecord(*attempt) for attempt in attempts], **changes)


def eventful():
    return tallied(
        tried(("a1", Verdict.BROKEN, 0, 0.5), ("a2", Verdict.OK, 0.5, 0.5), resumes=1),
        tried(("a1", Verdict.OUTRUN, 0, 0.5), ("a2", Verdict.OK, 0.3, 0.7), hedged=True),
        tried(("a2", Verdict.OUTRUN, 0.3, 0.1), ("a1", Verdict.OK, 0, 1), hedged=True),
        tried(
            ("a2", Verdict.OUTRUN, 0.3, 0.1),
            ("a1", Verdict.STALLED, 0, 0.6),
            ("a2", Verdict.OK, 0.6, 0.4),
            hedged=True,
        ),
        record(cached_tokens=64, reasoning_tokens=5),
        refused(status=413),
        record(attempts=[], status=499, outcome="cancelled", reason="cancelled"),
    )


def busy_gateway():
    load = Load(6, 0, 0.5, prefix_query_tokens=900, prefix_hit_tokens=300)
    demand = ModelDemand("m", None, 2, ["a1", "a2"], running=16, queued=24, wanted_slots=40)
    return gateway_status(
        replicas=[replica_status(load=load), replica_status("a2")], models=[demand]
    )


def test_failovers_hedges_and_refusals_are_told_apart():
    got = scrape(eventful())
    named = ("failovers", "hedges", "resumes", "refusals")
    assert {key: n for key, n in got.items() if key[0].split("_")[1] in named} == {
        ("backstay_failovers_total", "m", "broken"): 1,
        ("backstay_failovers_total", "m", "stalled"): 1,
        ("backstay_hedges_total", "m", "won"): 1,
        ("backstay_hedges_total", "m", "lost"): 2,
        ("backstay_resumes_total", "m"): 1,
        ("backstay_refusals_total", "m", "input_too_long", "acme"): 1,
    }


def test_the_prefix_hit_rate_is_of_requests_whose_engine_said():
    got = scrape(eventful())
    assert got["backstay_prefix_hit_tokens_total", "m", "acme"] == 64
    assert got["backstay_prefix_query_tokens_total", "m", "acme"] == 100
    assert not [key for key in scrape(tallied(record())) if "prefix" in key[0]]


def test_the_token_gap_leaves_out_the_first_token():
    got = scrape(tallied(record(first_token_s=0.5, duration_s=1.5, output_tokens=11)))
    assert got["gen_ai_server_time_per_output_token_seconds_sum", *CHAT] == pytest.approx(0.1)


def test_apis_are_apart_as_operations_and_together_as_requests():
    got = scrape(tallied(record(), record(api="messages"), record(api="completions")))
    assert got["backstay_requests_total", "short", "m", "good", "", "acme"] == 3
    name = "gen_ai_server_time_to_first_token_seconds_count"
    assert (got[name, *CHAT], got[name, "text_completion", *CHAT[1:]]) == (2, 1)


def test_demand_includes_the_queue_that_engines_cannot_see():
    got = scrape(gateway=busy_gateway())
    assert got["backstay_model_demand_requests", "m"] == 40
    assert got["backstay_model_desired_replicas", "m"] == 7  # 40 / 8 / 0.8
    assert got["backstay_model_batch_size", "m"] == 4
    assert got["backstay_replica_engine_prefix_hit_tokens_total", "a1"] == 300
    assert ("backstay_replica_engine_prefix_hit_tokens_total", "a2") not in got


def test_the_server_metrics_are_those_of_opentelemetry():
    names = pytest.importorskip("opentelemetry.semconv._incubating.metrics.gen_ai_metrics")
    theirs = {value for name, value in vars(names).items() if name.startswith("GEN_AI_SERVER_")}
    ours = {f.name for f in Scrape(Tally(), None, 0).collect() if f.name.startswith("gen_ai")}
    assert ours == {f"{name.replace('.', '_')}_seconds" for name in theirs}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_every_metric():
    text = generate_latest(Scrape(eventful(), busy_gateway(), 0))
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")


async def test_a_collector_that_fails_or_hangs_loses_only_its_own_families(monkeypatch):
    monkeypatch.setattr(metrics, "COLLECT_S", 0.01)

    async def good():
        return [GaugeMetricFamily("more", "", 1)]

    async def failing():
        raise KeyError

    more = await metrics.collected([failing, asyncio.Event().wait, good])
    assert b"\nmore 1.0\n" in generate_latest(Scrape(None, None, 0, more))
