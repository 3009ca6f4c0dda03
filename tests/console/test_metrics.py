import re
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from backstay.console import tally as limits
from backstay.console.metrics import Scrape
from backstay.console.tally import Tally
from backstay.records.canary import CanaryStatus
from backstay.records.engine import Load
from backstay.records.request import AttemptRecord
from backstay.records.verdict import Verdict
from tests.console.samples import gateway_status, replica_status
from tests.storage.samples import record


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
    counts = [got[name, "m", "short", le] for le in ("0.08", "0.1", "0.25", "300.0", "+Inf")]
    assert counts == [0, 1, 2, 2, 3]


def test_only_good_streams_have_a_first_token_time():
    got = scrape(tallied(record(first_token_s=None), record(outcome="bad", reason="timeout")))
    assert not [key for key in got if "first_token" in key[0]]
    assert got["gen_ai_server_request_duration_seconds_count", "timeout", "m", "short"] == 1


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
    manual = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    table = manual.partition("## Metrics")[2]
    listed = re.findall(r"`((?:backstay|gen_ai_server)_\w+)`", table)
    assert set(listed) == set(re.findall(r"# TYPE (\w+)", text))
