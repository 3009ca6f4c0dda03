import csv
import io
import json
import time
from datetime import datetime

import pytest
import typer
from typer.testing import CliRunner

from backstay.cli import slo
from backstay.config.slo import Objective
from backstay.ledger import slo_settings
from backstay.records.problem import Problem
from tests.support.ledger import ended, fill, filled

app = typer.Typer()
slo.register(app)

NOW = datetime.fromisoformat("2026-12-15T12:00:00Z").timestamp()
KEYS = ("eligible", "good", "bad", "sli", "budget", "burn", "excluded")


@pytest.fixture(autouse=True)
def _clock_and_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(time, "time", lambda: NOW)
    monkeypatch.chdir(tmp_path)


def run(*words, stdin=None):
    words = ["slo", *map(str, words)]
    return CliRunner().invoke(app, words, input=stdin, catch_exceptions=False)


def report(*words, **more):
    return json.loads(run("report", "--json", *words, **more).stdout)


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture
def ledger(tmp_path):
    """Fills the default state folder, as if a gateway had run for 90 days."""

    def ledger(records, slos=(), tenants=(), until_s=NOW):
        folder = tmp_path / "backstay-state"
        database = filled(folder, records, from_s=NOW - 90 * 86400, until_s=until_s)
        with database.writing() as connection:
            objectives = [Objective.model_validate(each) for each in slos]
            slo_settings.store(connection, slo_settings.SloSettings(objectives, list(tenants)))
        database.close()
        return database

    return ledger


@pytest.fixture(params=["ledger", "csv", "jsonl"])
def source(request, ledger, tmp_path):
    """Takes counts by outcome, and gives the arguments that name where they are."""

    def source(**counts):
        outcomes = [outcome for outcome, n in counts.items() for _ in range(n)]
        if request.param == "ledger":
            ledger([ended(NOW - 60, outcome=outcome) for outcome in outcomes])
            return []
        lines = ["time,outcome\n", *(f"{NOW},{outcome}\n" for outcome in outcomes)]
        if request.param == "jsonl":
            lines = [json.dumps({"time": NOW, "outcome": each}) + "\n" for each in outcomes]
        (path := tmp_path / f"outcomes.{request.param}").write_text("".join(lines))
        return [path]

    return source


ONE_EACH = {"cancelled": 1, "unauthenticated": 1}
FIVE = {"cancelled": 3, "unauthenticated": 2}


@pytest.mark.parametrize(
    ("good", "bad", "apart", "target", "sli", "budget", "burn"),
    [
        (18, 2, ONE_EACH, "0.95", 0.9, 1, 2),
        (18, 2, ONE_EACH, "99%", 0.9, 0.2, 10),
        (2, 3, {}, "0.95", 0.4, 0.25, 12),
        (48, 2, FIVE, "0.98", 0.96, 1, 2),
        (8, 2, {"malformed": 4}, "0.9", 0.8, 1, 2),  # floating point gives 2.0000000000000004
        (0, 0, {}, "0.999", None, 0, None),
        (0, 0, FIVE, "0.5", None, 0, None),
    ],
)
def test_the_figures_are_exact(source, good, bad, apart, target, sli, budget, burn):
    found = report(*source(good=good, bad=bad, **apart), "--target", target)
    assert [found[key] for key in KEYS] == [good + bad, good, bad, sli, budget, burn, apart]


def test_the_cancelled_may_count_as_bad(source):
    found = report(*source(good=48, bad=2, **FIVE), "--target", "0.98", "--cancelled", "bad")
    assert (found["bad"], found["excluded"], found["budget"]) == (5, {"unauthenticated": 2}, 1.06)
    assert (round(found["sli"], 5), round(found["burn"], 3)) == (0.90566, 4.717)


@pytest.mark.parametrize(
    ("counts", "status", "strict_status"),
    [
        ({"good": 20, "bad": 1}, 0, 0),
        ({"good": 19, "bad": 1}, 1, 1),  # exactly spent
        ({"good": 18, "bad": 2}, 1, 1),
        ({"cancelled": 1}, 0, 1),
    ],
)
def test_the_gate_closes_when_no_budget_is_left(source, counts, status, strict_status):
    words = ["gate", *source(**counts), "--target", "95%"]
    told = run(*words)
    assert (told.exit_code, "Freeze releases" in told.stdout) == (status, bool(status))
    strict = run(*words, "--strict", "--json")
    assert (strict.exit_code, json.loads(strict.stdout)["ok"]) == (strict_status, not strict_status)


def test_one_spent_objective_of_several_closes_the_gate(ledger):
    slos = [{"name": "all", "target": 0.5}, {"name": "quick", "target": 0.9}]
    slos[1] |= {"kind": "first_token", "threshold": "350ms"}
    ledger([ended(NOW - 9, first_token_s=s) for s in (0.1, 0.35, 0.3501, None)], slos)
    assert [(r["name"], r["good"], r["bad"]) for r in report()] == [("all", 4, 0), ("quick", 2, 1)]
    assert (run("gate").exit_code, run("gate", "--name", "all").exit_code) == (1, 0)
    assert report("--name", "quick", "--target", "0.5")["met"]


def test_the_default_sets_over_quota_apart_and_says_so_while_a_plain_target_does_not(ledger):
    refused = [ended(NOW - 9, outcome="bad", reason=r) for r in ("rate_limited", "queue_full")]
    ledger([*refused, ended(NOW - 9, client_retry=1)])
    (found,) = report()
    assert (found["bad"], found["excluded"], found["over_quota"]) == (1, {"over_quota": 1}, "apart")
    assert found["budget_minutes"] == 43.2
    text = run("report").stdout
    assert "Over-quota 429s are set apart" in text and "Client retries are counted" in text
    plain = report("--target", "0.9", "--client-retries", "apart")
    assert (plain["good"], plain["bad"], plain["excluded"]) == (0, 2, {"client_retry": 1})
    assert plain["client_retries"] == "apart"


def test_a_window_has_its_start_and_not_its_end_and_recovery_erases_nothing(ledger):
    ledger([ended(NOW - 3600, outcome="bad"), ended(NOW - 3600.5), ended(NOW - 10), ended(NOW - 1)])

    def counts(*words):
        found = report("--target", "0.9", *words)
        return found["good"], found["bad"]

    assert counts("--window", "1h") == (2, 1)
    assert counts("--from", "2026-12-15T11:00:00Z", "--until", NOW - 1) == (1, 1)
    assert counts("--until", "2026-12-15 12:00", "--time-zone", "Europe/Berlin") == (1, 0)
    assert counts("--from", "2026-12-15 11:00", "--window", "1m") == (0, 1)


def test_a_month_begins_and_ends_in_its_time_zone_across_a_clock_change(ledger):
    first_s, last_s = at("2026-11-01T00:00-04:00"), at("2026-12-01T00:00-05:00")
    inside = [ended(first_s), ended(last_s - 0.5)]
    outside = [ended(at_s, outcome="bad") for at_s in (first_s - 0.5, last_s)]
    own = {"name": "m", "target": 0.9, "calendar": "month", "time_zone": "America/New_York"}
    ledger(inside + outside, [own])
    for words in (["--month", "2026-11"], ["--month", "last"], ["--until", "2026-12-01"]):
        (found,) = report(*words)
        assert (found["good"], found["bad"], found["window"]["is_over"]) == (2, 0, True)
        assert found["window"]["until_s"] - found["window"]["from_s"] == 30 * 86400 + 3600
    (found,) = report()
    assert (found["good"], found["bad"], found["window"]["is_over"]) == (0, 1, False)
    assert found["window"]["from"] == "2026-12-01T00:00:00-05:00"


def test_time_with_no_gateway_makes_just_the_windows_that_hold_it_incomplete(ledger):
    database = ledger([ended(NOW - 900)], until_s=NOW - 600)
    fill(database, [ended(NOW - 5)], from_s=NOW - 300, until_s=NOW)
    database.close()
    (found,) = report("--window", "7m")
    assert (found["incomplete"], found["gap_s"]) == (True, 120)
    assert [(gap["cause"], gap["until_s"]) for gap in found["gaps"]] == [("down", NOW - 300)]
    assert not report("--window", "5m")[0]["incomplete"]
    assert "no gateway was recording" in run("report").stdout
    assert "Records begin at 2026-09-16" in run("report", "--window", "100d").stdout
    lenient = run("gate")
    assert lenient.exit_code == 0 and "incomplete window" in lenient.stdout
    assert run("gate", "--strict").exit_code == 1


def test_a_ledger_that_has_heard_no_gateway_vouches_for_nothing(tmp_path):
    filled(tmp_path / "s").close()
    assert report("--state", "s")[0]["incomplete"]


def test_a_statement_gives_each_tenant_its_own_result_and_names_stay_text(ledger):
    then_s = at("2026-11-20T00:00Z")
    records = [ended(then_s, tenant="=cmd()"), ended(then_s, tenant="=cmd()", outcome="bad")]
    records += [ended(then_s, tenant="gold"), ended(NOW - 5, tenant="gold", outcome="bad")]
    records += [ended(then_s, tenant="", outcome="unauthenticated")]
    slos = [{"name": "fleet", "target": 0.9}, {"name": "sla", "target": 0.99, "tenant": "gold"}]
    ledger(records, slos, tenants=["gold", "[red]idle"])
    words = "--by-tenant", "--month", "2026-11"
    assert [(r["tenant"], r["name"], r["sli"], r["met"]) for r in report(*words)] == [
        ("=cmd()", "fleet", 0.5, False),
        ("[red]idle", "fleet", None, None),
        ("gold", "sla", 1, True),
    ]
    rows = list(csv.DictReader(io.StringIO(run("report", *words, "--csv").stdout)))
    assert (rows[0]["tenant"], rows[0]["budget_left"]) == ("'=cmd()", "-0.8")
    assert "[red]idle" in run("report", *words).stdout
    (own,) = report("--by-tenant", "--tenant", "gold")
    assert (own["name"], own["bad"], own["window"]["kind"]) == ("sla", 1, "month")


def test_throughput_is_reported_in_minutes_for_the_tenants_that_have_a_promise(ledger):
    promised = {"tenant": "gold", "promised": 100, "provisioned": True}
    refused = {"outcome": "bad", "reason": "queue_full", "first_token_s": None, "attempts": []}
    records = [ended(NOW - 150, **promised), ended(NOW - 30, **promised, **refused), ended(NOW - 9)]
    ledger(records, [{"name": "promise", "kind": "throughput", "target": 0.9}])
    assert [(r["good"], r["bad"], r["burn"]) for r in report()] == [(1, 1, 5)]
    assert [(r["tenant"], r["sli"]) for r in report("--by-tenant")] == [("gold", 0.5)]


def test_a_config_replaces_the_stored_objectives_and_names_the_state_folder(ledger, tmp_path):
    ledger([ended(NOW - 5, model="m", version="1"), ended(NOW - 5, model="m", version="2")])
    (tmp_path / "backstay-state").rename("kept")
    slos = "slos: [{name: new, target: 99.95%, version: '2'}]"
    (tmp_path / "c.yaml").write_text(f"replicas: [http://a]\nstate: kept\n{slos}")
    (found,) = report("--config", "c.yaml")
    assert (found["name"], found["target"], found["eligible"]) == ("new", 0.9995, 1)


def test_a_target_that_is_barely_missed_is_not_shown_as_met():
    rows = "time,outcome\n" + "1,good\n" * 998 + "1,bad\n"
    assert "99.899%" in run("report", "-", "--target", "99.9%", stdin=rows).stdout


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--target 95", "--target: .* 99.9%"),
        ("--target 1", "no budget"),
        ("--target nan", "--target"),
        ("--name other", "use one of: completion"),
        ("--tenant amce", "no request of amce"),
        ("--tenant \udcff", "--tenant"),
        ("--by-tenant --tenant \udcff", "--tenant"),
        ("--month 2026-13", "2026-11"),
        ("--month last --window 1d", "whole window"),
        ("--window soon", "duration"),
        ("--from 01/02/2026", "ambiguous"),
        ("--from 0001-01-01 --time-zone Asia/Tokyo", "--from"),
        ("--from 2026-12-02 --until 2026-12-01", "empty"),
        ("--time-zone Mars/Olympus", "IANA"),
        ("--time-zone ../../etc", "IANA"),
        ("--cancelled good", "'bad' or 'apart'"),
        ("--state nowhere", "no ledger"),
        ("--csv --json", "choose one"),
        ("missing.csv", "No such file"),
    ],
)
def test_bad_input_is_refused_with_its_mend(ledger, words, phrase):
    ledger([ended(NOW - 5)])
    with pytest.raises(Problem, match=phrase):
        run("report", *words.split())
