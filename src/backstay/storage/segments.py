"""The journal's format on disk.

A journal is a folder of segments, `<number>.journal`, whose numbers rise in the order written.
A segment is a header and then frames. A frame is a length, a CRC-32 and that many bytes of
msgpack: a batch, or in format 1 a bare list of request records. Only one process ever
writes a given segment.
"""

import os
import re
import struct
import time
import zlib
from pathlib import Path

from backstay.records.problem import Problem

VERSION = 2
MAGIC = b"BACKSTAY"
HEADER = struct.Struct("<8sI")  # magic, version
FRAME = struct.Struct("<II")  # the payload's length and its CRC-32
MAX_PAYLOAD_BYTES = 16 * 2**20

_NAME = re.compile(r"([0-9]{20})\.journal")


def path_of(folder: Path, number: int) -> Path:
    return folder / f"{number:020}.journal"


def numbers(folder: Path) -> list[int]:
    """The segments in a folder, oldest first. A folder that cannot be listed has none."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(int(match[1]) for name in names if (match := _NAME.fullmatch(name)))


def next_number(folder: Path) -> int:
    """A number above all before it. The clock keeps it rising after the folder is emptied."""
    return max(time.time_ns() // 1000, max(numbers(folder), default=0) + 1)


def begun_s(number: int) -> float:
    """When a segment was made, in Unix time."""
    return number / 1e6


def frame(payload: bytes) -> bytes:
    return FRAME.pack(len(payload), zlib.crc32(payload)) + payload


def is_header(start: bytes, path: Path) -> bool:
    """Whether these bytes begin a segment. One from a newer Backstay is refused."""
    if len(start) < HEADER.size:
        return False
    magic, version = HEADER.unpack_from(start)
    if magic == MAGIC and version > VERSION:
        raise Problem(
            f"{path} has journal format {version}, and this Backstay reads up to {VERSION}; "
            "upgrade Backstay, or choose another folder with --state"
        )
    return bool(magic == MAGIC)


def refuse_newer(folder: Path) -> None:
    for number in numbers(folder):
        path = path_of(folder, number)
        try:
            with path.open("rb") as file:
                is_header(file.read(HEADER.size), path)
        except OSError:
            continue  # a bad disk is no reason not to serve
