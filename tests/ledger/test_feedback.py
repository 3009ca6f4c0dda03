import random

import pytest
from sqlalchemy import event

from backstay.backends import erasure
from backstay.ledger import feedback
from backstay.ledger.feedback_summary import summarise
from backstay.ledger.totals import Scope
from backstay.records.problem import Problem
from backstay.records.pseudonym import pseudonym
from tests.support.feedback import on_disk, report
from tests.support.ledger import ended, fill, filled

NOW = 1_800_000_000.0
WEEK_S = 7 * 86400
SECRET = b"s" * 32


@pytest.fixture
def database(tmp_path):
    database = filled(tmp_path)
    # Some builds of SQLite zero what they delete unasked, which would hide a lapse.
    database.close()
    event.listen(database._engine, "connect", lambda c, _: c.execute("PRAGMA secure_delete=OFF"))
    yield database
    database.close()


def call(database, function, *arguments):
    with database.writing() as connection:
        return function(connection, *arguments)


def listed(database, now=NOW):
    return call(database, feedback.read, Scope(), now)


def test_eight_of_ten_reports_on_a_hundred_requests_are_two_different_shares(database):
    requests = [ended(NOW - 100 + n) for n in range(100)]
    outside = [ended(NOW - WEEK_S - 1), ended(NOW - 5, tenant="", outcome="unauthenticated")]
    fill(database, requests + outside)
    for n, request in enumerate([*requests[:10], outside[0]]):
        report(database, request, "wrong_source" if n < 8 else "unsafe", now=NOW)
    summary = call(database, summarise, Scope(), NOW)
    assert (summary.requests, summary.reports, summary.share_of_requests_reported) == (100, 10, 0.1)
    (source,) = (own for own in summary.categories if own.category == "wrong_source")
    assert (source.share_of_reports, source.share_of_requests_reported) == (0.8, 0.08)

    other = call(database, summarise, Scope(tenant="other"), NOW)
    assert (other.requests, other.reports, other.share_of_requests_reported) == (0, 0, None)


def test_a_repeat_counts_once_and_does_not_put_off_the_expiry(database):
    request = ended(NOW)
    assert report(database, request, now=NOW) == "taken"
    assert report(database, request, "unsafe", now=NOW + 1000) == "repeat"
    assert [own.category for own in listed(database, NOW + WEEK_S - 0.001)] == ["unsafe"]
    assert listed(database, NOW + WEEK_S) == []
    assert report(database, request, now=NOW + WEEK_S) == "taken"


def test_a_rejected_report_is_apart_and_a_repeat_does_not_bring_it_back(database):
    fill(database, [request := ended(NOW - 1)])
    report(database, request, now=NOW)
    call(database, feedback.settle, [request.id], "rejected", NOW)
    assert report(database, request, now=NOW) == "repeat"
    summary = call(database, summarise, Scope(), NOW)
    assert (summary.reports, summary.rejected) == (0, 1)


def test_a_full_tenant_crowds_out_nobody_and_settling_makes_room(database):
    first, second, third = (ended(NOW) for _ in range(3))
    outcomes = [report(database, own, now=NOW, most=2) for own in (first, second, third, first)]
    assert outcomes == ["taken", "taken", "full", "repeat"]
    assert report(database, other := ended(NOW, tenant="other"), now=NOW, most=2) == "taken"
    assert call(database, feedback.full_tenants, 2, NOW) == ["acme"]
    call(database, feedback.settle, [second.id], "rejected", NOW)
    assert report(database, third, now=NOW, most=2) == "taken"
    assert {own.request_id for own in listed(database)} == {first.id, third.id, other.id}


def test_no_byte_of_a_forgotten_or_expired_report_is_left_in_the_files(database, tmp_path):
    chance, users = random.Random(1), [pseudonym(SECRET, "acme", n) for n in ("ada", "bo", "cy")]
    ids = [f"req_{chance.getrandbits(96):024x}" for _ in range(300)]
    for n, id in enumerate(ids):
        report(database, ended(NOW, id=id, user=users[n % 3]), now=NOW + n % 3)
    report(database, ended(NOW, tenant="other", user=pseudonym(SECRET, "other", "bo")), now=NOW + 9)

    def left():
        with database.reading() as connection:
            assert erasure.empty_log(connection)
        stored = on_disk(tmp_path)
        return [any(own.encode() in stored for own in (users[n], *ids[n::3])) for n in range(3)]

    assert left() == [True, True, True]
    assert call(database, feedback.forget, SECRET, "acme", "bo") == 100
    assert left() == [True, False, True]
    assert call(database, feedback.expire, NOW + WEEK_S) == 100
    assert left() == [False, False, True]
    assert call(database, feedback.forget, SECRET, "acme", users[2]) == 100
    assert left() == [False, False, False]
    assert [own.tenant for own in listed(database)] == ["other"]


def test_the_log_is_not_called_empty_while_a_reader_holds_it(database, monkeypatch):
    monkeypatch.setattr(erasure, "_READERS_WAIT_MS", 0)
    report(database, ended(NOW), now=NOW)
    with database.reading() as reader:
        feedback.read(reader, Scope(), NOW)
        call(database, feedback.expire, NOW + WEEK_S)
        with database.reading() as connection:
            assert not erasure.empty_log(connection)


@pytest.mark.parametrize("name", ["\udc80", "a\0b", "\x1b[2J"])
def test_names_that_nothing_could_have_do_no_harm(database, name):
    report(database, ended(NOW), now=NOW)
    assert call(database, feedback.forget, SECRET, "acme", name) == 0
    for function, *arguments in (
        (feedback.forget, SECRET, name, "ada"),
        (feedback.forget, SECRET, "acme", ""),
        (feedback.find, name, NOW),
        (summarise, Scope(model=name), NOW),
    ):
        with pytest.raises(Problem) as refused:
            call(database, function, *arguments)
        assert str(refused.value).isprintable() and "cannot use" not in str(refused.value)
    assert len(listed(database)) == 1
