"""Starts a process tree on one core, reads its CPU time and memory, and ends it."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1


def tree(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def cpu_s(root: psutil.Process) -> float:
    """User and system time of every thread and descendant, those that have ended included."""
    total_s = 0.0
    for process in tree(root):
        with suppress(psutil.NoSuchProcess, OSError):
            reaped = process.cpu_times()
            # The id that clock_getcpuclockid(3) gives. That clock counts nanoseconds,
            # where /proc counts ticks of 10 ms.
            own_s = time.clock_gettime(~process.pid << 3 | 2)
            total_s += own_s + reaped.children_user + reaped.children_system
    return total_s


def rss_bytes(root: psutil.Process) -> int:
    total = 0
    for process in tree(root):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def claim_cores() -> int | None:
    """Pin this process to one core. Returns another for the gateways, if there are two."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        return None
    os.sched_setaffinity(0, {cores[0]})
    return cores[-1]


@contextmanager
def spawn(
    command: list[str], env: dict[str, str], log: Path, core: int | None
) -> Iterator[psutil.Process]:
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        # Even a benchmark that is killed outright then leaves nothing running.
        prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if core is not None:
            os.sched_setaffinity(0, {core})

    with log.open("wb") as output:
        child = subprocess.Popen(
            command,
            env=env,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=prepare,
        )
    root = psutil.Process(child.pid)
    try:
        yield root
    finally:
        members = tree(root)
        os.killpg(child.pid, signal.SIGKILL)
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()
