"""`tainted.json` in the state folder: the windows in which replicas may have answered wrongly."""

import logging
import threading
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from backstay.records.problem import Problem
from backstay.records.taint import Taint
from backstay.storage.files import write_whole

NAME = "tainted.json"
FORMAT = 1
MOST_TAINTS = 1000
RETRY_S = 5.0
_MOST_BYTES = 32 * 2**20

_log = logging.getLogger("backstay.gateway")

_Taints = dict[tuple[str, float], Taint]


class _File(msgspec.Struct):
    format: int
    windows: msgspec.Raw = msgspec.Raw()


class _Damaged(Problem):
    pass


def read_taints(state: Path) -> list[Taint]:
    """Oldest first. It blocks on the disk, is safe beside the writer, and raises Problem."""
    path = state / NAME
    try:
        with path.open("rb") as file:
            stored = msgspec.json.decode(file.read(_MOST_BYTES), type=_File)
        if stored.format <= FORMAT:
            return msgspec.json.decode(stored.windows, type=list[Taint])
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Problem(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _Damaged(f"{path} is damaged; restore it, or delete it to start anew") from None
    raise Problem(
        f"{path} has format {stored.format}, and this Backstay reads up to {FORMAT}; "
        "upgrade Backstay, or move it away"
    )


class TaintWriter:
    """Its thread does all that touches the disk, and tries again until the disk takes it."""

    def __init__(self, state: Path) -> None:
        self._state = state
        self._started_s = time.time()
        self._own: _Taints = {}  # replaced whole, so the thread needs no lock
        self._changed = threading.Event()
        self._is_closing = False
        self.fault = ""  # why the last write failed, until one succeeds
        self._thread = threading.Thread(target=self._keep_stored, name="taints", daemon=True)
        self._thread.start()

    def put(self, taint: Taint) -> None:
        """Add a window, or update the one with the same replica and start."""
        self._own = _newest(self._own | {_key(taint): taint})
        self._changed.set()

    def close(self, timeout_s: float) -> None:
        self._is_closing = True
        self._changed.set()
        self._thread.join(timeout_s)

    def _keep_stored(self) -> None:
        while True:
            self._changed.clear()
            is_last, fault = self._is_closing, ""
            try:
                self._store(self._own)
            except Problem as problem:
                fault = f"windows of wrong answers are not stored: {problem}"
            except OSError as error:
                fault = f"cannot write {self._state / NAME}: {error.strerror}"
            if fault and fault != self.fault:
                _log.warning("%s", fault)
            self.fault = fault
            if is_last:
                return
            self._changed.wait(RETRY_S if fault else None)

    def _store(self, own: _Taints) -> None:
        path = self._state / NAME
        try:
            stored = read_taints(self._state)
        except _Damaged:
            _log.warning("%s is damaged, and is kept as %s", path, f"{NAME}.damaged")
            path.replace(f"{path}.damaged")
            stored = []
        taints = list(_newest({_key(t): self._ended(t) for t in stored} | own).values())
        if taints == stored:
            return
        content = msgspec.json.encode(_File(FORMAT, msgspec.Raw(msgspec.json.encode(taints))))
        write_whole(path, content + b"\n")

    def _ended(self, taint: Taint) -> Taint:
        """A gateway that crashed left it open, and nothing would ever close it."""
        if taint.until_s is None:
            return replace(taint, until_s=self._started_s, was_cut_short=True)
        return taint


def _key(taint: Taint) -> tuple[str, float]:
    return taint.replica, taint.from_s


def _newest(taints: _Taints) -> _Taints:
    """Those that ended longest ago give way."""
    by_end = sorted(taints.values(), key=lambda t: (t.until_s is None, t.until_s or 0))
    return {_key(t): t for t in sorted(by_end[-MOST_TAINTS:], key=lambda t: t.from_s)}
