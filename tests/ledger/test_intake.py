import asyncio
import math
import shutil
import sqlite3
from types import SimpleNamespace

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import backstay.console.features  # noqa: F401  It loads every module that has a table.
from backstay.ledger import coverage, intake, tables, totals
from backstay.ledger.store import ledger_in
from backstay.records.problem import Problem
from backstay.records.request import Batch
from backstay.storage import journal_writer, segments
from backstay.storage.journal_writer import JournalWriter, SegmentFiles
from tests.storage.samples import record
from tests.support.ledger import ended, filled

START_S = 1_800_000_000


def batch(number, count=2, run="r", at_s=None):
    at_s = START_S + (number if at_s is None else at_s)
    return Batch(run, number, number * count, at_s, at_s + 1, [ended(at_s) for _ in range(count)])


def write(state, *payloads):
    files = SegmentFiles(state / "journal")
    for payload in payloads:
        files.write(segments.frame(msgspec.msgpack.encode(payload)))
    files.close()
    return segments.path_of(files.folder, segments.numbers(files.folder)[-1])


def seen(state, now=0):
    """How many requests the ledger counts, and its gaps."""
    with ledger_in(state) as database, database.reading() as connection:
        found = totals.read(connection, totals.Scope(), 0, math.inf)
        gaps = coverage.gaps(connection, 0, math.inf, START_S + now)
    times = [(g.cause, g.from_s - START_S, g.until_s - START_S, g.records_lost) for g in gaps]
    return sum(total.requests for total in found), times


def test_replaying_a_journal_counts_nothing_twice(tmp_path):
    path = write(tmp_path, batch(0), batch(1))
    assert seen(tmp_path) == seen(tmp_path) == (4, [])
    shutil.copy(path, segments.path_of(path.parent, segments.next_number(path.parent)))
    write(tmp_path, batch(2))
    assert seen(tmp_path) == (6, [])


def test_a_torn_tail_loses_only_itself_and_leaves_a_gap(tmp_path):
    path = write(tmp_path, batch(0), batch(1), batch(2))
    path.write_bytes(path.read_bytes()[:-9])
    write(tmp_path, batch(0, run="next", at_s=7))
    assert seen(tmp_path) == (6, [("down", 2, 7, None)])


def test_a_frame_that_is_still_being_written_is_read_once_it_is_whole(tmp_path):
    path = write(tmp_path, batch(0), batch(1))
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    assert seen(tmp_path) == (2, [])
    path.write_bytes(whole)
    assert seen(tmp_path) == (4, [])


def test_lost_batches_are_counted_and_a_silent_gateway_is_down(tmp_path):
    write(tmp_path, batch(0), batch(3))
    assert seen(tmp_path, now=60) == (4, [("lost", 1, 3, 4), ("down", 4, 60, None)])


def test_a_batch_that_turns_up_late_closes_its_gap(tmp_path):
    write(tmp_path, batch(0), batch(2))
    assert seen(tmp_path) == (4, [("lost", 1, 2, 2)])
    write(tmp_path, batch(1))
    assert seen(tmp_path) == (6, [])


async def test_records_that_a_full_disk_refuses_are_counted_as_lost(tmp_path):
    class Full(SegmentFiles):
        def write(self, frame):
            if b"refused" in frame:
                raise OSError(28, "No space left on device")
            super().write(frame)

    writer = JournalWriter(Full(tmp_path / "journal"))
    for name in ("kept", "refused-1", "refused-2", "last"):
        writer.append(record(name))
        writer.flush()
    assert await asyncio.to_thread(writer.close, 30)
    count, gaps = seen(tmp_path, now=-START_S)
    assert (count, [(gap[0], gap[3]) for gap in gaps]) == (2, [("lost", 2)])


async def test_time_in_which_the_gateway_was_frozen_stays_a_gap(tmp_path, monkeypatch):
    clock = SimpleNamespace(time=lambda: START_S + at_s)
    monkeypatch.setattr(journal_writer, "time", clock)
    at_s = 0
    writer = JournalWriter(SegmentFiles(tmp_path / "journal"))
    for at_s in (1, 4, 64, 65):
        writer.append(ended(START_S + at_s))
        writer.flush()
    assert await asyncio.to_thread(writer.close, 30)
    assert seen(tmp_path, now=65) == (4, [("down", 4, 64, None)])


async def test_a_gap_begins_when_the_port_closes_and_not_when_the_last_answer_ends(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(journal_writer, "time", SimpleNamespace(time=lambda: START_S + at_s))
    at_s = 0
    writer = JournalWriter(SegmentFiles(tmp_path / "journal"))
    at_s = 1
    writer.note_port_closed()
    at_s = 4
    writer.append(ended(START_S + at_s))
    assert await asyncio.to_thread(writer.close, 30)
    assert seen(tmp_path, now=9) == (1, [("down", 1, 9, None)])


def test_a_failed_intake_takes_nothing_and_the_next_takes_all(tmp_path, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("database or disk is full")

    write(tmp_path, batch(0))
    with monkeypatch.context() as patch:
        patch.setattr(intake, "_STEPS", (*intake._STEPS, fail))
        assert seen(tmp_path) == (0, [])
    assert seen(tmp_path) == (2, [])


def test_a_journal_of_format_1_is_read(tmp_path):
    fields = msgspec.to_builtins(record())[:17]
    fields[15] = [["a1", "ok"]]
    path = write(tmp_path, [fields])
    header = segments.HEADER.pack(segments.MAGIC, 1)
    path.write_bytes(header + path.read_bytes()[len(header) :])
    assert seen(tmp_path)[0] == 1


def test_the_migrations_make_just_the_tables_that_the_code_uses(tmp_path):
    with filled(tmp_path).reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
    assert (tmp_path / "ledger.sqlite").stat().st_mode & 0o777 == 0o600


def test_a_newer_a_damaged_and_a_missing_ledger_are_each_explained(tmp_path):
    with pytest.raises(Problem, match=r"no ledger.*--state"):
        seen(tmp_path)
    database = filled(tmp_path)
    with database.writing() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    database.close()
    with pytest.raises(Problem, match=r"format 999.*upgrade"):
        seen(tmp_path)
    database.path.write_bytes(b"not SQLite" * 1000)
    with pytest.raises(Problem, match="move it away"):
        seen(tmp_path)


def test_a_ledger_is_known_to_be_moved_even_if_another_has_taken_its_place(tmp_path):
    database = filled(tmp_path)
    assert not database.is_moved
    database.path.rename(tmp_path / "old")
    assert database.is_moved
    database.path.touch()
    assert database.is_moved
