"""Ties a program or a folder to this process, so that neither outlasts it, even after kill -9."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_SWEEP_TRIES = 20
_SELF = [sys.executable, "-P", "-m", "backstay.runtime.tether"]


@contextlib.contextmanager
def program(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Call this from the main thread: the kernel watches the thread that started the program."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*_SELF, "run", str(os.getpid()), *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def folder(prefix: str) -> Iterator[Path]:
    path = tempfile.mkdtemp(prefix=prefix)
    # Leaving this block, or dying, closes the sweeper's input.
    with subprocess.Popen([*_SELF, "sweep", path], stdin=subprocess.PIPE, start_new_session=True):
        try:
            yield Path(path)
        finally:
            shutil.rmtree(path, ignore_errors=True)


def _run(parent: int, command: list[str]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() == parent:  # or it died before the kernel was told to watch
        os.execv(command[0], command)


def _sweep(path: str) -> None:
    sys.stdin.read()
    for _ in range(_SWEEP_TRIES):  # a process on its way out may still add a file
        shutil.rmtree(path, ignore_errors=True)
        if not os.path.exists(path):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    if sys.argv[1] == "run":
        _run(int(sys.argv[2]), sys.argv[3:])
    else:
        _sweep(sys.argv[2])
