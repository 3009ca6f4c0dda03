"""A file's or standard input's lines of text, however they were encoded and ended."""

import codecs
import io
import sys
from collections.abc import Generator
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from backstay.records.problem import Problem

MAX_LINE_CHARACTERS = 2**20

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed; pipe it in with `gzip -dc FILE` and name the file -",
    b"PAR1": "a Parquet file; export it as CSV",
}


def file_name(path: Path) -> str:
    if path == Path("-"):
        return "<stdin>"
    return str(path) if str(path).isprintable() else ascii(str(path))


def read_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """Each line with its number from 1, and with `\\n` for its end. `-` is standard input."""
    name = file_name(path)
    try:
        with nullcontext(sys.stdin.buffer) if path == Path("-") else path.open("rb") as file:
            text = _as_text(file, name)
            lines = iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    cause = f"this line is over {MAX_LINE_CHARACTERS:,} characters"
                    raise Problem(f"{name}:{number}: {cause}; put each record on a line of its own")
                if "\0" in line:
                    raise Problem(f"{name}:{number}: this is not text; give CSV or JSON Lines")
                yield number, line if line.isascii() else _repair(line)
    except IsADirectoryError:
        raise Problem(f"{name}: this is a folder; name a file in it") from None
    except OSError as error:
        raise Problem(f"{name}: {error.strerror}; check the path and its permissions") from None


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _as_text(file: BinaryIO, name: str) -> io.TextIOBase:
    head = file.read(4)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise Problem(f"{name}: this is {what}")
    encoding, errors = "utf-8", "surrogateescape"
    if head.startswith(codecs.BOM_UTF16_LE) or head[1:2] == b"\0":
        encoding, errors = "utf-16-le", "replace"
    elif head.startswith((codecs.BOM_UTF16_BE, b"\0")):
        encoding, errors = "utf-16-be", "replace"
    return io.TextIOWrapper(io.BufferedReader(_Rejoined(head, file)), encoding, errors)


def _repair(line: str) -> str:
    """Drop a byte-order mark, and read what is not UTF-8 as Windows wrote it."""
    line = line.removeprefix("\ufeff")
    try:
        line.encode()
    except UnicodeEncodeError:
        return line.encode(errors="surrogateescape").decode("cp1252", "replace")
    return line
