"""Appends request records to the journal, without ever making the event loop wait for a disk."""

import asyncio
import contextlib
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from backstay.records.event import Event
from backstay.records.request import Batch, RequestRecord
from backstay.storage import segments

BATCH_S = 0.2
HEARTBEAT_S = 1.0
FROZEN_S = 5.0  # a longer silence is time in which the gateway served nobody
FRAME_RECORDS = 2048
FRAME_EVENTS = 2048
BACKLOG_BYTES = 16 * 2**20
SEGMENT_BYTES = 8 * 2**20
TOTAL_BYTES = 256 * 2**20
MAX_SEGMENTS = 1024

_log = logging.getLogger("backstay.journal")


class SegmentFiles:
    """The blocking half: puts frames into segments, and removes the oldest segments."""

    def __init__(
        self,
        folder: Path,
        *,
        first: int = 0,
        segment_bytes: int = SEGMENT_BYTES,
        total_bytes: int = TOTAL_BYTES,
    ) -> None:
        self.folder = folder
        self._number = first - 1
        self._segment_bytes = segment_bytes
        self._total_bytes = total_bytes
        self._fd: int | None = None
        self._size = 0

    def mark_start(self) -> None:
        """Give an empty journal a segment, so that a quiet start is not taken for a removed one."""
        if not segments.numbers(self.folder):
            with contextlib.suppress(OSError):  # the first record will report it
                self.write(b"")

    def write(self, frame: bytes) -> None:
        if self._size + len(frame) > self._segment_bytes or not self._is_intact():
            self.close()
        if self._fd is None:
            self._fd = self._begin()
            frame = segments.HEADER.pack(segments.MAGIC, segments.VERSION) + frame
        try:
            rest = memoryview(frame)
            while rest:
                rest = rest[os.write(self._fd, rest) :]
        except OSError:
            # Nothing may follow a torn frame, and a full disk must not collect empty files.
            if not self._size:
                with contextlib.suppress(OSError):
                    self._path.unlink()
            self.close()
            raise
        self._size += len(frame)

    def close(self) -> None:
        fd, self._fd, self._size = self._fd, None, 0
        if fd is not None:
            with contextlib.suppress(OSError), open(fd, "wb", buffering=0):
                os.fsync(fd)

    @property
    def _path(self) -> Path:
        return segments.path_of(self.folder, self._number)

    def _is_intact(self) -> bool:
        """A file that was deleted or cut short still takes writes, which nobody could read."""
        try:
            return os.stat(self._path).st_size == self._size
        except OSError:
            return False

    def _begin(self) -> int:
        # Not its parents: a state folder made here would have no lock and no version.
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._make_room()
        self._number = max(self._number + 1, segments.next_number(self.folder))
        return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def _make_room(self) -> None:
        used = self._segment_bytes
        for count, number in enumerate(reversed(segments.numbers(self.folder)), start=2):
            path = segments.path_of(self.folder, number)
            with contextlib.suppress(FileNotFoundError):
                used += path.stat().st_size
                if used > self._total_bytes or count > MAX_SEGMENTS:
                    path.unlink()


class JournalWriter:
    """The loop's half: gathers records into frames, and hands them to a thread."""

    def __init__(self, files: SegmentFiles, *, backlog_bytes: int = BACKLOG_BYTES) -> None:
        self._files = files
        self._backlog_bytes = backlog_bytes
        self._loop = asyncio.get_running_loop()
        self._batch: list[RequestRecord] = []
        self._events: list[Event] = []
        self._events_left_out = 0
        self._frames: queue.SimpleQueue[tuple[bytes, int] | None] = queue.SimpleQueue()
        self._run, self._number, self._appended = secrets.token_hex(8), 0, 0
        self._from_s, self._is_serving = time.time(), True
        self.fault = ""  # why the last write failed, until one succeeds
        # Each counter has one writer, so none needs a lock. These are the loop's:
        self._queued_bytes = self._dropped = 0
        # and these are the thread's:
        self._settled_bytes = self._failed = 0
        self._thread = threading.Thread(target=self._write_frames, name="journal", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> int:
        return self._dropped + self._failed

    def append(self, record: RequestRecord) -> None:
        if not self._batch:
            self._loop.call_later(BATCH_S, self.flush)
        self._batch.append(record)

    def note(self, event: Event) -> None:
        """It is written with the next records, or as soon if there are none."""
        if not self._events:
            self._loop.call_later(BATCH_S, self.flush)
        if len(self._events) < FRAME_EVENTS:
            self._events.append(event)
        else:
            self._events_left_out += 1

    async def beat(self) -> None:
        """Write even with no traffic, so that a silent journal means a gateway that is down."""
        while True:
            if not self._batch:
                self._enqueue([])
            await asyncio.sleep(HEARTBEAT_S)

    def note_port_closed(self) -> None:
        """Callers are refused from now on, so later batches vouch for no more time."""
        self._enqueue([])
        self._is_serving = False

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        for start in range(0, len(batch), FRAME_RECORDS):
            self._enqueue(batch[start : start + FRAME_RECORDS])
        if self._events:
            self._enqueue([], self._take_events())

    def close(self, timeout_s: float) -> bool:
        """Write what is left, and say whether the disk answered in time. This blocks."""
        self.flush()
        self._enqueue([])
        self._frames.put(None)
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        if self._events_left_out:
            text = f"{self._events_left_out:,} more events came at once, and are left out"
            events.append(Event(time.time(), "gateway", "", text, "warning"))
            self._events_left_out = 0
        return events

    def _enqueue(self, records: list[RequestRecord], events: Sequence[Event] = ()) -> None:
        until_s = max(time.time(), self._from_s) if self._is_serving else self._from_s
        if until_s - self._from_s > FROZEN_S:
            self._from_s = until_s
        batch = Batch(
            self._run, self._number, self._appended, self._from_s, until_s, records, list(events)
        )
        try:
            payload = msgspec.msgpack.encode(batch)
        except (UnicodeError, OverflowError):
            payload = b""
        fits = 0 < len(payload) <= segments.MAX_PAYLOAD_BYTES
        if not fits and len(records) > 1:
            # Halve it, so that a record which cannot be stored costs only itself.
            self._enqueue(records[: len(records) // 2])
            self._enqueue(records[len(records) // 2 :])
            return
        self._number, self._from_s = self._number + 1, until_s
        self._appended += len(records)
        frame = segments.frame(payload) if fits else b""
        if frame and self._queued_bytes - self._settled_bytes + len(frame) <= self._backlog_bytes:
            self._queued_bytes += len(frame)
            self._frames.put((frame, len(records)))
        else:
            self._dropped += len(records)

    def _write_frames(self) -> None:
        while (item := self._frames.get()) is not None:
            frame, count = item
            try:
                self._files.write(frame)
            except OSError as error:
                self._failed += count
                self._note(f"cannot write the journal in {self._files.folder}: {error.strerror}")
            else:
                self._note("")
            self._settled_bytes += len(frame)
        self._files.close()

    def _note(self, fault: str) -> None:
        if fault != self.fault:
            _log.warning("%s", fault or "the journal takes records again")
        self.fault = fault
