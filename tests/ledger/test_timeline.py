import contextlib
import json
import random
import time

import pytest
import typer
from typer.testing import CliRunner

from backstay.cli import timeline as command
from backstay.config.schema import Retention
from backstay.ledger import events, retention
from backstay.ledger import timeline as stored
from backstay.ledger.store import ledger_in
from backstay.records.event import Event
from backstay.records.problem import Problem
from backstay.records.request import AttemptRecord
from backstay.records.verdict import Verdict
from backstay.storage.journal_writer import FRAME_EVENTS, JournalWriter, SegmentFiles
from tests.storage.samples import record
from tests.support.ledger import fill, filled

NOW_S = 1_800_000_000


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(filled(tmp_path)) as database:
        yield database


def read(ledger, window="1000d", limit=1000, now=NOW_S):
    with ledger.reading() as connection:
        return stored.timeline(connection, window, limit, now)


def tell(ledger, *times_s, text="it is down"):
    with ledger.writing() as connection:
        events.add(connection, [Event(at_s, "replica", "a", text, "warning") for at_s in times_s])


def failed_over(id, at_s, replica="a", verdict=Verdict.BROKEN, began_s=1, **changes):
    attempts = [AttemptRecord(replica, verdict, 0, 1), AttemptRecord("z", Verdict.OK, began_s, 1)]
    return record(id, time_s=NOW_S + at_s - 1, duration_s=2, attempts=attempts, **changes)


def test_500_streams_resumed_at_once_are_one_line_however_their_records_arrive(ledger):
    records = [failed_over(f"s{n}", n / 250, f"r{n % 9}", resumes=1) for n in range(500)]
    random.Random(1).shuffle(records)
    fill(ledger, [failed_over("plain", 1, outcome="bad")])
    for start in range(0, 500, 50):
        fill(ledger, records[start : start + 50])
    (event,) = read(ledger)
    assert event.text == (
        "501 requests failed over from replicas 'a', 'r0', 'r1' and others (broken): "
        "500 resumed mid-stream, 1 still failed"
    )
    assert (event.time_s, event.subject, event.request_id[0]) == (NOW_S, "m", "s")


def test_a_pause_or_a_minute_ends_a_burst_and_each_model_has_its_own(ledger):
    for at_s in (*range(0, 100, 2), 110):
        fill(ledger, [failed_over(f"r{at_s}", at_s)])
    fill(ledger, [failed_over("other", 1, verdict=Verdict.MOVED, model="n", resumes=1)])
    found = read(ledger)
    assert [event.request_id for event in found] == ["r110", "r62", "other", "r0"]
    assert found[2].text == "a stream was resumed after it left replica 'a' (moved)"
    assert [event.level for event in found[2:]] == ["info", "warning"]


def test_a_hedge_is_no_failover(ledger):
    fill(ledger, [failed_over("r", 0, verdict=Verdict.OUTRUN, began_s=0.5, hedged=True)])
    assert read(ledger) == []


def test_the_window_and_limit_choose_the_newest_and_a_repeated_event_is_kept_once(ledger):
    tell(ledger, NOW_S - 100, NOW_S - 30, NOW_S - 10)
    tell(ledger, NOW_S - 10)
    fill(ledger, [failed_over("r", -20)])
    assert [NOW_S - event.time_s for event in read(ledger, "1m")] == [10, 20, 30]
    assert [event.kind for event in read(ledger, limit=2)] == ["replica", "failover"]
    for window, limit in (("soon", 1), ("-1h", 1), ("1h", 0), ("1h", 1001)):
        with pytest.raises(Problem, match=r"^(window|limit): "):
            read(ledger, window, limit)


def test_retention_removes_the_old_and_the_surplus(ledger, monkeypatch):
    tell(ledger, NOW_S - 200, NOW_S - 3, NOW_S - 2, NOW_S - 1)
    fill(ledger, [failed_over("r", -200)])
    retention.prune(ledger, Retention(keep_totals=100), NOW_S)
    assert [NOW_S - event.time_s for event in read(ledger)] == [1, 2, 3]
    monkeypatch.setattr(stored, "MOST_KEPT", 2)
    retention.prune(ledger, Retention(), NOW_S)
    assert [NOW_S - event.time_s for event in read(ledger)] == [1, 2]


async def test_a_flood_of_events_is_cut_short_and_says_so(tmp_path):
    writer = JournalWriter(SegmentFiles(tmp_path / "journal"))
    for n in range(FRAME_EVENTS + 7):
        writer.note(Event(1.0 + n, "replica", "a", "it is down"))
    assert writer.close(30)
    with ledger_in(tmp_path) as database:
        newest, last_kept = read(database, "100000d", 2)
    assert newest.text.startswith("7 more events") and last_kept.time_s == FRAME_EVENTS


def test_the_command_prints_the_latest_last_and_keeps_names_as_text(ledger, tmp_path):
    def backstay(*flags):
        command.register(app := typer.Typer())
        return CliRunner().invoke(app, ["--state", str(tmp_path), *flags], catch_exceptions=False)

    assert "Nothing happened" in backstay().stdout
    tell(ledger, time.time() - 2, text="[red]first\x1b[2J")
    tell(ledger, time.time() - 1, text="second")
    _, first, second = backstay().stdout.splitlines()
    assert first.endswith(r"[red]first\x1b[2J") and second.endswith("second")
    assert "the newest 1;" in backstay("--limit", "1").stdout
    assert json.loads(backstay("--json").stdout)[0]["text"] == "second"
