"""Follows the journal as it grows, a batch at a time. Its calls block on the disk."""

import os
import zlib
from pathlib import Path

import msgspec

from backstay.records.request import Batch, RequestRecord
from backstay.storage import segments

BATCH_BYTES = 2**18

_DECODER = msgspec.msgpack.Decoder(Batch | list[RequestRecord])


class JournalReader:
    def __init__(self, folder: Path, *, first: int = 0, offset: int = 0) -> None:
        """`first` and `offset` may be an earlier reader's `place`."""
        self._folder = folder
        self._number = first - 1
        self._start = first, offset
        self._fd: int | None = None
        self._offset = 0
        self.is_at_end = False  # whether the last read took all that there was
        self.damaged = 0  # frames and tails that had to be skipped

    @property
    def place(self) -> tuple[int, int]:
        """The segment and the offset up to which it has read."""
        return max(self._start, (self._number, self._offset))

    def read(self) -> list[RequestRecord]:
        """The next records, or none once it has caught up."""
        while batches := self.read_batches():
            if records := [record for batch in batches for record in batch.records]:
                return records
        return []

    def read_batches(self) -> list[Batch]:
        """The next batches, or none once it has caught up."""
        # List first: a segment is complete only if a later one existed before it was read.
        later = [number for number in segments.numbers(self._folder) if number > self._number]
        while True:
            if self._fd is not None:
                if batches := self._read_frames(self._fd):
                    self.is_at_end = not later and self._offset >= os.fstat(self._fd).st_size
                    return batches
                if later and os.fstat(self._fd).st_size > self._offset:
                    self.damaged += 1
            if not later:
                return []
            self._open(later.pop(0))

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def _open(self, number: int) -> None:
        self.close()
        try:
            self._fd = os.open(segments.path_of(self._folder, number), os.O_RDONLY)
        except FileNotFoundError:
            self._fd = None  # removed since it was listed
        self._number, self._offset = number, 0

    def _read_frames(self, fd: int) -> list[Batch]:
        """Read whole frames, stopping at one that is torn or still being written."""
        if not self._offset:
            start = os.pread(fd, segments.HEADER.size, 0)
            if not segments.is_header(start, segments.path_of(self._folder, self._number)):
                return []
            first, offset = self._start
            self._offset = max(segments.HEADER.size, offset if self._number == first else 0)
        batches: list[Batch] = []
        offset = self._offset
        while not batches or offset - self._offset < BATCH_BYTES:
            head = os.pread(fd, segments.FRAME.size, offset)
            if len(head) < segments.FRAME.size:
                break
            length, crc = segments.FRAME.unpack(head)
            if not 0 < length <= segments.MAX_PAYLOAD_BYTES:
                break
            payload = os.pread(fd, length, offset + len(head))
            if len(payload) < length:
                break
            if batch := self._decode(payload, crc, offset):
                batches.append(batch)
            offset += len(head) + length
        self._offset = offset
        return batches

    def _decode(self, payload: bytes, crc: int, offset: int) -> Batch | None:
        try:
            found = _DECODER.decode(payload) if zlib.crc32(payload) == crc else None
        except msgspec.DecodeError:
            found = None
        if isinstance(found, list):  # format 1 knew no runs, so each frame stands alone
            times = [record.ended_s for record in found] or [segments.begun_s(self._number)]
            return Batch(f"{self._number}+{offset}", 0, 0, min(times), max(times), found)
        self.damaged += found is None
        return found
