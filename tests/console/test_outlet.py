import json
import os
import select
import time
from collections import Counter

import msgspec
import pytest

from backstay.console import request_lines
from backstay.console.outlet import Outlet
from backstay.records.problem import Problem
from backstay.storage import segments
from backstay.storage.journal_writer import SegmentFiles
from backstay.storage.state import StateFolder
from tests.storage.samples import record


class Bench:
    def __init__(self, folder):
        self.state, self.sent = StateFolder(folder), []
        self.state.journal.mkdir()
        self.place = folder / "lines.place"
        self._files = SegmentFiles(self.state.journal)

    def journal(self, *ids, time_s=1000.0):
        batch = [record(id, time_s=time_s) for id in ids]
        self._files.write(segments.frame(msgspec.msgpack.encode(batch)))

    def process(self, since_s=0, send=None):
        """The life of one control process."""
        outlet = Outlet("lines", self.state, send or self._take)
        outlet.open(since_s)
        outlet.send_all()
        outlet.close()
        return outlet

    def _take(self, records, counts):
        self.sent += [r.id for r in records]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_a_restart_repeats_nothing_and_sends_what_ended_meanwhile(bench):
    bench.journal("a", "b")
    bench.process()
    bench.journal("c")
    bench.process(since_s=time.time())
    assert bench.sent == ["a", "b", "c"]


def test_a_batch_that_a_crash_cut_short_is_not_sent_again(bench):
    def crash(records, counts):
        raise SystemExit

    bench.journal("a")
    with pytest.raises(SystemExit):
        bench.process(send=crash)
    bench.journal("b")
    bench.process()
    assert bench.sent == ["b"]


def test_turning_it_on_brings_no_old_requests(bench):
    bench.process().forget()
    bench.journal("old")
    bench.journal("new", time_s=3000)
    bench.process(since_s=2000)
    assert bench.sent == ["new"]


@pytest.mark.parametrize("damage", [b"", b"\0" * 28, b"\xff" * 5000])
def test_a_damaged_place_repeats_nothing_and_is_mended(bench, damage):
    bench.journal("a")
    bench.process()
    bench.place.write_bytes(damage)
    bench.process()
    bench.journal("b", time_s=time.time())
    bench.process()
    assert bench.sent == ["a", "b"]


def test_a_place_that_cannot_be_written_is_a_warning_and_new_requests_still_go(bench):
    bench.place.mkdir()
    bench.journal("old")
    bench.journal("new", time_s=time.time() + 3600)
    assert "cannot write" in bench.process().fault
    assert bench.sent == ["new"]


def test_lines_are_whole_in_each_write_and_names_stay_text(monkeypatch):
    writes, counts = [], Counter()
    monkeypatch.setattr(os, "write", lambda fd, data: writes.append(data) or len(data))
    records = [record(str(n), tenant='a"\n\x1b[2J') for n in range(100)]
    request_lines.write(records, counts, as_json=True)
    monkeypatch.undo()
    assert len(writes) < 50
    assert all(len(data) <= select.PIPE_BUF and data.endswith(b"\n") for data in writes)
    lines = [json.loads(line) for line in b"".join(writes).splitlines()]
    assert [(s["request_id"], s["tenant"]) for s in lines] == [(r.id, r.tenant) for r in records]
    assert counts == {"sent": 100}
    assert request_lines.text_line(records[0]).decode()[:-1].isprintable()


def test_lines_that_nobody_reads_are_counted_as_dropped():
    reading, writing = os.pipe()
    os.close(reading)
    counts = Counter()
    with pytest.raises(Problem, match="being lost"):
        request_lines.write([record(), record()], counts, as_json=False, fd=writing)
    os.close(writing)
    assert counts == {"dropped": 2}
