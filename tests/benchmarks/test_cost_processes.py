"""The cost benchmark sees a gateway's whole process tree, and ends all of it."""

import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from benchmarks.cost import processes
from benchmarks.cost.measurement import Measurement
from benchmarks.cost.startup import gateway_child

WORK = """
import threading, time
def spin():
    while time.thread_time() < 0.3: pass
thread = threading.Thread(target=spin)
thread.start()
thread.join()
held = b"x" * 50_000_000
"""
WAIT = "print('ready', flush=True); import time; time.sleep(60)"


def until(condition):
    while not condition():
        time.sleep(0.01)


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def parent_of(child, tmp_path):
    log = tmp_path / "log"
    run = f"subprocess.run([sys.executable, '-c', {child!r}], start_new_session=True)"
    script = f"import subprocess, sys; {run}; {WAIT}"
    with processes.spawn([sys.executable, "-c", script], {}, log, None) as root:
        until(lambda: "ready" in log.read_text())
        yield root


@pytest.mark.parametrize("child", [WORK + WAIT, WORK], ids=["running", "ended"])
def test_the_cpu_time_of_a_childs_thread_is_counted(child, tmp_path):
    with parent_of(child, tmp_path) as root:
        own = root.cpu_times()
        assert processes.cpu_s(root) - own.user - own.system > 0.27


def test_a_childs_memory_is_counted(tmp_path):
    with parent_of(WORK + WAIT, tmp_path) as root:
        assert processes.rss_bytes(root) - root.memory_info().rss > 50e6


def test_a_child_in_a_session_of_its_own_is_ended_and_then_reads_as_a_fault(tmp_path):
    with parent_of(WAIT, tmp_path) as root:
        (child,) = root.children()
    with pytest.raises(psutil.NoSuchProcess):
        root.status()
    until(lambda: ended(child) or time.time() > child.create_time() + 30)
    result = Measurement()
    result.read({"child": child}, processes.cpu_s)
    assert result.faults == ["the process of child ended"]


def test_the_gateway_child_is_told_from_a_sibling_with_the_word_in_a_path(tmp_path):
    log = tmp_path / "log"
    script = f"""
import subprocess, sys
for role in ("control", "gateway"):
    subprocess.Popen([sys.executable, "-c", {WAIT!r}, "/srv/gateway", role])
import time; time.sleep(60)
"""
    with processes.spawn([sys.executable, "-c", script], {}, log, None) as root:
        until(lambda: log.read_text().count("ready") == 2)
        assert gateway_child(root).cmdline()[-1] == "gateway"
