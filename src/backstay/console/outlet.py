"""Hands the journal's records to one output, each at most once, from a thread of its own.

The journal is the queue, so an output that is slow or stuck holds nothing up and takes no memory.
The place in it is stored before a batch is sent: a crash may lose that batch, but repeats none.
"""

import contextlib
import logging
import os
import struct
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable

from backstay.records.problem import Problem
from backstay.records.request import RequestRecord
from backstay.storage import segments
from backstay.storage.journal_reader import JournalReader
from backstay.storage.state import StateFolder

POLL_S = 0.5
_PLACE = struct.Struct("<QQd")  # the segment, the offset, and the time before which none is sent

_log = logging.getLogger("backstay.control")

# It counts each record as "sent" or "dropped", or not at all. Raises Problem.
Send = Callable[[list[RequestRecord], Counter[str]], None]


class Outlet:
    def __init__(self, name: str, state: StateFolder, send: Send) -> None:
        self.name = name
        self.counts = Counter[str]()
        self._journal, self._path = state.journal, state.path / f"{name}.place"
        self._send = send
        self._reader: JournalReader | None = None
        self._since_s = 0.0
        self._send_fault = self._disk_fault = ""
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def fault(self) -> str:
        return "; ".join(filter(None, (self._send_fault, self._disk_fault)))

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, since_s: float) -> None:
        """It goes on from its stored place, or else with requests that end after `since_s`."""
        self._stop.clear()
        self._thread = threading.Thread(
            target=self._run, args=[since_s], name=self.name, daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """After one more pass."""
        self._stop.set()

    def wait(self, timeout_s: float) -> None:
        if self._thread is not None:
            self._thread.join(max(0.0, timeout_s))

    def forget(self) -> None:
        """For an output that is off, so that turning it on brings no old requests."""
        self._send_fault = self._disk_fault = ""
        with contextlib.suppress(OSError):
            self._path.unlink()

    def open(self, since_s: float) -> None:
        stored = self._stored()
        self._begin(*stored or (self._segment_at(since_s), 0, since_s))
        self._store()
        if self._disk_fault:  # so the last process may have sent more than it could note
            self._begin(self._segment_at(now := time.time()), 0, now)

    def send_all(self) -> None:
        assert self._reader is not None
        while batch := self._reader.read():
            self._store()
            if fresh := [record for record in batch if record.ended_s >= self._since_s]:
                self._deliver(fresh)
        if self._disk_fault:
            self._store()

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()

    def _run(self, since_s: float) -> None:
        self.open(since_s)
        is_last = False
        while not is_last:
            is_last = self._stop.wait(POLL_S)
            # The follower tells of a journal that cannot be read.
            with contextlib.suppress(OSError, Problem):
                self.send_all()
        self.close()

    def _deliver(self, records: list[RequestRecord]) -> None:
        try:
            self._send(records, self.counts)
        except Problem as problem:
            self._send_fault = str(problem)
        except Exception:
            fault = f"a fault in Backstay is losing {self.name}; see serve's log"
            if fault != self._send_fault:
                _log.exception("could not send %s", self.name)
            self._send_fault = fault
        else:
            self._send_fault = ""

    def _begin(self, segment: int, offset: int, since_s: float) -> None:
        self.close()
        self._reader = JournalReader(self._journal, first=segment, offset=offset)
        self._since_s = since_s

    def _segment_at(self, at_s: float) -> int:
        numbers = segments.numbers(self._journal)
        return max((n for n in numbers if segments.begun_s(n) <= at_s), default=0)

    def _stored(self) -> tuple[int, int, float] | None:
        try:
            with self._path.open("rb") as file:
                stored = file.read(_PLACE.size + 4)
        except OSError:
            return None
        if len(stored) == _PLACE.size + 4 and stored == _sealed(stored[:-4]):
            return _PLACE.unpack(stored[:-4])
        return self._segment_at(now := time.time()), 0, now  # what was sent is not known

    def _store(self) -> None:
        """In place, which a full disk still allows."""
        assert self._reader is not None
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(_sealed(_PLACE.pack(*self._reader.place, self._since_s)))
        except OSError as error:
            self._disk_fault = (
                f"cannot write {self._path} ({error.strerror}), so a restart will skip some "
                f"{self.name}; make it writable"
            )
        else:
            self._disk_fault = ""


def _sealed(place: bytes) -> bytes:
    return place + zlib.crc32(place).to_bytes(4, "little")
