import asyncio
import errno
import os
import shutil
import threading

import msgspec
import pytest

from backstay.records.problem import Problem
from backstay.records.request import Batch
from backstay.storage import segments
from backstay.storage.journal_reader import JournalReader
from backstay.storage.journal_writer import JournalWriter, SegmentFiles
from tests.storage.samples import record


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "journal"


def frame(*ids):
    return segments.frame(msgspec.msgpack.encode([record(id) for id in ids]))


def write(folder, *frames, **options):
    files = SegmentFiles(folder, **options)
    for one in frames:
        files.write(one)
    files.close()
    return segments.path_of(folder, segments.numbers(folder)[-1])


def ids(reader):
    return [record.id for batch in iter(reader.read, []) for record in batch]


async def test_records_reach_the_disk_unchanged_without_a_flush(folder):
    writer, reader = JournalWriter(SegmentFiles(folder)), JournalReader(folder)
    sent = [record("a"), record("b", first_token_s=None, attempts=[], observed=["rate"])]
    for one in sent:
        writer.append(one)
    while not (got := reader.read()):
        await asyncio.sleep(0.02)
    assert got == sent
    assert writer.close(30)


async def test_a_large_batch_is_read_once_and_in_order_across_segments(folder):
    writer = JournalWriter(SegmentFiles(folder, segment_bytes=300_000))
    sent = [str(n) for n in range(10_000)]
    for id in sent:
        writer.append(record(id))
    writer.close(30)
    assert len(segments.numbers(folder)) > 2
    assert ids(JournalReader(folder)) == sent


def test_a_reader_can_start_after_an_earlier_run(folder):
    write(folder, frame("old"))
    first = segments.next_number(folder)
    write(folder, frame("new"), first=first)
    assert ids(JournalReader(folder, first=first)) == ["new"]


def test_a_tail_torn_at_any_byte_loses_only_itself(folder):
    torn = write(folder, frame("kept"), frame("torn"))
    write(folder, frame("after"))
    whole = torn.read_bytes()
    for cut in range(1, len(frame("torn"))):
        torn.write_bytes(whole[:-cut])
        reader = JournalReader(folder)
        assert (ids(reader), reader.damaged) == (["kept", "after"], 1)
        reader.close()


def test_a_tail_of_zeros_after_a_power_cut_is_skipped(folder):
    write(folder, frame("kept"), bytes(4096))
    write(folder, frame("after"))
    assert ids(JournalReader(folder)) == ["kept", "after"]


def test_a_frame_still_being_written_is_read_when_it_is_whole(folder):
    path = write(folder, frame("a"))
    whole, reader, got = path.read_bytes(), JournalReader(folder), []
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        got += ids(reader)
    assert (got, reader.damaged) == (["a"], 0)


def test_a_flipped_byte_costs_only_its_frame(folder):
    path = write(folder, frame("one"), frame("two"), frame("three"))
    path.write_bytes(path.read_bytes().replace(b"two", b"twO"))
    reader = JournalReader(folder)
    assert (ids(reader), reader.damaged) == (["one", "three"], 1)


def test_the_oldest_segments_go_at_the_cap_and_other_files_stay(folder):
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    write(folder, *(frame(str(n)) for n in range(100)), segment_bytes=500, total_bytes=2000)
    assert sum(path.stat().st_size for path in folder.glob("*.journal")) <= 2000
    kept = ids(JournalReader(folder))
    assert 10 < len(kept) < 100
    assert kept == [str(n) for n in range(100 - len(kept), 100)]
    assert (folder / "notes.txt").exists()


def test_a_newer_journal_is_refused(folder):
    folder.mkdir()
    segments.path_of(folder, 1).write_bytes(segments.HEADER.pack(segments.MAGIC, 3))
    with pytest.raises(Problem, match=r"format 3.*upgrade"):
        segments.refuse_newer(folder)
    with pytest.raises(Problem, match=r"format 3.*upgrade"):
        JournalReader(folder).read()


def test_a_vanished_folder_is_made_again_and_the_reader_follows(folder):
    files, reader = SegmentFiles(folder), JournalReader(folder)
    files.write(frame("before"))
    assert ids(reader) == ["before"]
    shutil.rmtree(folder)
    files.write(frame("after"))
    assert ids(reader) == ["after"]
    assert ids(JournalReader(folder)) == ["after"]


def test_a_disk_that_fills_up_mid_frame_loses_only_those_frames(folder, monkeypatch):
    files, real_write = SegmentFiles(folder), os.write
    files.write(frame("before"))

    def write_a_little(fd, data):
        real_write(fd, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_a_little)
        for _ in range(5):
            with pytest.raises(OSError, match="No space"):
                files.write(frame("lost"))
    files.write(frame("after"))
    assert ids(JournalReader(folder)) == ["before", "after"]
    assert len(segments.numbers(folder)) == 2


async def test_a_read_only_disk_is_counted_and_named(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    writer = JournalWriter(SegmentFiles(folder))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        writer.append(record())
        writer.append(record())
        writer.close(30)
    assert writer.lost == 2
    assert "Read-only file system" in writer.fault


async def test_a_hung_disk_blocks_nothing_and_its_backlog_is_bounded(folder):
    freed = threading.Event()

    class Hung(SegmentFiles):
        def write(self, frame):
            freed.wait()
            super().write(frame)

    batch = Batch("0" * 16, 0, 0, 0.5, 0.5, [record("0")])
    writer = JournalWriter(
        Hung(folder), backlog_bytes=3 * len(segments.frame(msgspec.msgpack.encode(batch)))
    )
    for n in range(10):
        writer.append(record(str(n)))
        writer.flush()
    assert writer.lost == 7
    assert not writer.close(0.01)
    freed.set()
    assert writer.close(30)
    assert ids(JournalReader(folder)) == ["0", "1", "2"]


async def test_a_record_that_cannot_be_encoded_costs_only_itself(folder):
    writer = JournalWriter(SegmentFiles(folder))
    for one in (record("a"), record("\ud800"), record("b"), record(output_tokens=2**70)):
        writer.append(one)
    writer.close(30)
    assert (ids(JournalReader(folder)), writer.lost) == (["a", "b"], 2)


def test_a_segment_that_is_emptied_while_in_use_costs_no_later_record(folder):
    files = SegmentFiles(folder)
    files.write(frame("a"))
    os.truncate(segments.path_of(folder, segments.numbers(folder)[-1]), 0)
    files.write(frame("b"))
    files.close()
    assert ids(JournalReader(folder)) == ["b"]
