import contextlib

import pytest

from backstay.cli import slo_text
from backstay.config.slo import Objective
from backstay.ledger import marks, tainted
from backstay.ledger.reports import Reporter
from backstay.ledger.windows import Window
from backstay.records.canary import Identity
from backstay.records.request import AttemptRecord
from backstay.records.taint import Taint
from backstay.records.verdict import Verdict
from backstay.storage.taints import TaintWriter
from tests.support.ledger import ended, filled


def resumed(at_s, first, second):
    """It ran for 40 s on each."""
    attempts = [
        AttemptRecord(first, Verdict.BROKEN, 0, 40),
        AttemptRecord(second, Verdict.OK, 40, 40),
    ]
    return ended(at_s, duration_s=80, attempts=attempts, resumes=1)


@pytest.fixture
def database(tmp_path):
    """Replica a1 was wrong from 100 to 200."""
    records = [ended(99), ended(150), ended(150, tenant="other", outcome="bad"), ended(202)]
    records += [ended(150, attempts=[AttemptRecord("a10", Verdict.OK)]), ended(290, duration_s=99)]
    records += [resumed(130, "a1", "b"), resumed(260, "b", "a1"), resumed(260, "a1", "b")]
    writer = TaintWriter(tmp_path)
    for from_s in (100, 140):
        writer.put(Taint("a1", Identity("vllm", "m"), from_s, 200, "it moved"))
    writer.close(30)
    with contextlib.closing(filled(tmp_path, records, from_s=0, until_s=300)) as database:
        yield database


def report(database, from_s=0, until_s=300, **scope):
    with database.reading() as connection:
        reporter = Reporter(connection, database.path.parent, 300)
        objective = Objective(name="o", target=0.9, **scope)
        return reporter.report(objective, Window("fixed", from_s, until_s, "UTC"))


def test_an_answer_counts_once_if_its_attempt_on_the_replica_met_the_window(database):
    found = report(database)
    assert (found.tainted.answers, found.tainted.counted_good, found.good) == (4, 3, 8)
    assert not found.tainted.is_partial
    assert "later found corrupted: 4, of which 3" in slo_text.reports([found])
    assert report(database, tenant="other").tainted.answers == 1
    assert report(database, from_s=280).tainted.answers == 1
    assert report(database, until_s=100).tainted == tainted.Tainted()


def test_past_the_bound_the_count_says_that_it_is_partial(database, monkeypatch):
    monkeypatch.setattr(tainted, "MOST_ROWS", 1)
    assert report(database).tainted.is_partial


def test_once_requests_have_expired_the_count_is_partial_and_an_edge_moves_openly(database):
    with database.writing() as connection:
        marks.write(connection, {marks.REQUESTS_FROM: 160})
    found = report(database, from_s=70)
    assert (found.tainted.is_partial, found.window.from_s) == (True, 60)


def test_a_damaged_list_of_windows_does_not_stop_the_report(database, tmp_path):
    (tmp_path / "tainted.json").write_text("{")
    found = report(database)
    assert found.good == 8 and "is damaged" in slo_text.reports([found])
