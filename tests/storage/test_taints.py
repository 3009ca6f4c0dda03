import json

import pytest

from backstay.records.canary import Identity
from backstay.records.problem import Problem
from backstay.records.taint import Taint
from backstay.storage import taints
from backstay.storage.taints import TaintWriter, read_taints
from tests.support.serve import wait_until


def taint(from_s=10.0, until_s=20.0):
    return Taint("a", Identity("vllm", "m"), from_s, until_s, "it moved")


def store(folder, *windows):
    writer = TaintWriter(folder)
    for window in windows:
        writer.put(window)
    writer.close(30)
    return writer


def test_format_1_stays_readable(tmp_path):
    window = {"replica": "a", "identity": {"engine": "vllm", "model": "m"}, "reason": "it moved"}
    windows = [window | {"from_s": 10, "until_s": 20}]
    (tmp_path / "tainted.json").write_text(json.dumps({"format": 1, "windows": windows}))
    assert read_taints(tmp_path) == [taint()]


def test_a_window_is_updated_in_place_and_outlasts_its_writer(tmp_path):
    store(tmp_path, taint(until_s=None), taint())
    store(tmp_path, taint(30, 40))
    assert read_taints(tmp_path) == [taint(), taint(30, 40)]
    assert (tmp_path / "tainted.json").stat().st_mode & 0o777 == 0o600


def test_a_window_that_a_crash_left_open_is_ended_by_the_next_writer(tmp_path):
    store(tmp_path, taint(until_s=None))
    assert read_taints(tmp_path) == [taint(until_s=None)]
    store(tmp_path)
    (ended,) = read_taints(tmp_path)
    assert ended.was_cut_short and ended.until_s > 10


def test_past_the_bound_the_oldest_closed_window_gives_way(tmp_path, monkeypatch):
    monkeypatch.setattr(taints, "MOST_TAINTS", 3)
    store(tmp_path, taint(0, None), *(taint(n, n + 1) for n in range(1, 6)))
    assert [window.from_s for window in read_taints(tmp_path)] == [0, 4, 5]


def test_a_disk_that_refuses_is_reported_and_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(taints, "RETRY_S", 0.01)
    (obstacle := tmp_path / ".tainted.json.new").mkdir()
    writer = TaintWriter(tmp_path)
    writer.put(taint())
    wait_until(lambda: "cannot write" in writer.fault)
    obstacle.rmdir()
    wait_until(lambda: not writer.fault)
    writer.close(30)
    assert read_taints(tmp_path) == [taint()]


@pytest.mark.parametrize("content", [b"", b"\xff", b'{"format": 1, "windows": [3]}'])
def test_a_damaged_file_is_refused_by_the_reader_and_set_aside_by_the_writer(tmp_path, content):
    (tmp_path / "tainted.json").write_bytes(content)
    with pytest.raises(Problem, match="is damaged"):
        read_taints(tmp_path)
    store(tmp_path, taint())
    assert read_taints(tmp_path) == [taint()]
    assert (tmp_path / "tainted.json.damaged").read_bytes() == content


def test_a_newer_format_is_never_overwritten(tmp_path):
    (tmp_path / "tainted.json").write_text('{"format": 2}')
    assert "has format 2" in store(tmp_path, taint()).fault
    assert (tmp_path / "tainted.json").read_text() == '{"format": 2}'
