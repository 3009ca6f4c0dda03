import json
import time

import pytest
from typer.testing import CliRunner

from backstay.cli.main import app
from backstay.ledger import marks
from backstay.records.problem import Problem
from backstay.records.pseudonym import pseudonym
from backstay.records.request import AttemptRecord
from backstay.records.verdict import Verdict
from backstay.storage.state import StateFolder
from tests.support.ledger import ended, filled

NOW = time.time()


@pytest.fixture(scope="module")
def backstay(tmp_path_factory):
    attempts = [
        AttemptRecord("a2", Verdict.OUTRUN, 0.3, 0.1, 100, 0),
        AttemptRecord("a1", Verdict.BROKEN, 0.1, 0.5, 100, 7),
        AttemptRecord("a3", Verdict.OK, 0.6, 0.4, 107, 13),
    ]
    refusal = {"attempts": [], "outcome": "bad", "reason": "queue_full", "first_token_s": None}
    records = [
        ended(NOW - 10, id="moved", attempts=attempts, hedged=True, resumes=1),
        ended(NOW - 20, id="large", input_tokens=9000, tenant="[red]\x1b[2J"),
        ended(NOW - 30, id="slow", duration_s=50.0, input_tokens=10),
        ended(NOW - 40, id="refused", status=429, input_tokens=1, output_tokens=0, **refusal),
        ended(NOW - 2 * 86400, id="old", input_tokens=99_000),
    ]
    state = tmp_path_factory.mktemp("state")
    database = filled(state, records)
    with database.writing() as connection:
        marks.write(connection, {marks.REQUESTS_FROM: int(NOW - 3 * 86400)})
    database.close()

    def invoke(*words):
        words = [*words, "--state", str(state)]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    return invoke


def test_a_story_tells_the_attempts_in_the_order_that_they_began(backstay):
    rows = [" ".join(line.split()) for line in backstay("request", "moved").splitlines()]
    assert rows[-3:] == [
        "1 a1 +0.100 s 0.500 s 100 7 broken: the answer was cut or unreadable",
        "2 hedge a2 +0.300 s 0.100 s 100 0 outrun: the other attempt was quicker",
        "3 failover a3 +0.600 s 0.400 s 107 13 ok: finished normally",
    ]
    assert "Resumed 1 time(s)" in rows


def test_a_refused_request_has_a_story_too(backstay):
    shown = backstay("request", "refused")
    assert "bad (queue_full), status 429" in shown
    assert "sent to no replica" in shown


def test_an_only_attempt_has_the_requests_times(backstay):
    (attempt,) = json.loads(backstay("request", "slow", "--json"))["attempts"]
    assert (attempt["duration_s"], attempt["output_tokens"]) == (50, 20)


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ([], ["large", "moved", "slow", "refused"]),
        (["--by", "time", "--limit", "1"], ["slow"]),
        (["--by", "first-token", "--outcome", "bad"], []),
        (["--window", "3d", "--limit", "2"], ["old", "large"]),
        (["--window", "20s", "--until", str(NOW - 15)], ["large", "slow"]),
        (["--tenant", "acme", "--outcome", "good"], ["moved", "slow"]),
        (["--model", "' OR 1=1"], []),
    ],
)
def test_top_sorts_and_filters(backstay, flags, ids):
    found = json.loads(backstay("top", "--json", *flags))["requests"]
    assert [story["request_id"] for story in found] == ids


def test_top_says_when_its_window_reaches_past_what_is_kept(backstay):
    assert "no longer kept" in backstay("top", "--window", "9999999999d")
    assert "no longer kept" not in backstay("top")


def test_a_name_is_neither_markup_nor_a_control(backstay):
    assert "[red]\\x1b[2J" in backstay("top")
    assert "[red]\\x1b[2J" in backstay("request", "large")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["request", "req_0"], "has no request req_0.*no longer kept"),
        (["request", "a\udcff\0"], "no request id"),
        (["top", "--by", "cost"], "one of tokens"),
        (["top", "--limit", "9" * 30], "from 1 to 1000"),
        (["top", "--window", "-1h"], "positive duration"),
        (["top", "--until", "noon"], "write a time"),
        (["top", "--outcome", "ok"], "one of good"),
        (["top", "--tenant", "\udcff"], "printable"),
    ],
)
def test_bad_input_is_told_its_mend(backstay, words, message):
    with pytest.raises(Problem, match=message):
        backstay(*words)


@pytest.mark.parametrize("claim", ["user", "session"])
def test_top_finds_a_user_or_a_session_by_name_or_by_pseudonym(tmp_path, claim):
    secret = StateFolder(tmp_path).secret()
    stored = {tenant: pseudonym(secret, tenant, "ada") for tenant in "ab"}
    records = [ended(NOW - 9, id=t, tenant=t, **{claim: own}) for t, own in stored.items()]
    filled(tmp_path, [*records, ended(NOW - 9, id="other", tenant="a")]).close()

    def ids(*flags):
        words = ["top", "--json", "--state", str(tmp_path), f"--{claim}", *flags]
        found = json.loads(CliRunner().invoke(app, words).stdout)["requests"]
        return sorted(story["request_id"] for story in found)

    assert ids("ada") == ["a", "b"]
    assert ids("ada", "--tenant", "b") == ids(stored["b"]) == ["b"]
