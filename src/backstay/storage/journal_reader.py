"""Follows the journal as it grows, a batch at a time. Its calls block on the disk."""

import os
import zlib
from pathlib import Path

import msgspec

from backstay.records.request import RequestRecord
from backstay.storage import segments

BATCH_BYTES = 2**18

_DECODER = msgspec.msgpack.Decoder(list[RequestRecord])


class JournalReader:
    def __init__(self, folder: Path, *, first: int = 0) -> None:
        self._folder = folder
        self._number = first - 1
        self._fd: int | None = None
        self._offset = 0
        self.damaged = 0  # frames and tails that had to be skipped

    def read(self) -> list[RequestRecord]:
        """The next records, or none once it has caught up."""
        # List first: a segment is complete only if a later one existed before it was read.
        later = [number for number in segments.numbers(self._folder) if number > self._number]
        while True:
            if self._fd is not None:
                if records := self._read_frames(self._fd):
                    return records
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

    def _read_frames(self, fd: int) -> list[RequestRecord]:
        """Read whole frames, stopping at one that is torn or still being written."""
        if not self._offset:
            start = os.pread(fd, segments.HEADER.size, 0)
            if not segments.is_header(start, segments.path_of(self._folder, self._number)):
                return []
            self._offset = segments.HEADER.size
        records: list[RequestRecord] = []
        offset = self._offset
        while not records or offset - self._offset < BATCH_BYTES:
            head = os.pread(fd, segments.FRAME.size, offset)
            if len(head) < segments.FRAME.size:
                break
            length, crc = segments.FRAME.unpack(head)
            if not 0 < length <= segments.MAX_PAYLOAD_BYTES:
                break
            payload = os.pread(fd, length, offset + len(head))
            if len(payload) < length:
                break
            offset += len(head) + length
            records += self._decode(payload, crc)
        self._offset = offset
        return records

    def _decode(self, payload: bytes, crc: int) -> list[RequestRecord]:
        try:
            if zlib.crc32(payload) == crc:
                return _DECODER.decode(payload)
        except msgspec.DecodeError:
            pass
        self.damaged += 1
        return []
