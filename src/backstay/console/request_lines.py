"""Writes a log line for each request, many at a time."""

import os
import select
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from backstay.config.faults import printable
from backstay.ledger.story import iso, story
from backstay.records.problem import Problem
from backstay.records.request import RequestRecord

_encode = msgspec.json.Encoder().encode
_HEAD = b'{"time":"%s","level":"INFO","process":"control","message":"request",'


def json_line(record: RequestRecord) -> bytes:
    return _HEAD % iso(record.ended_s).encode() + _encode(story(record))[1:] + b"\n"


def text_line(r: RequestRecord) -> bytes:
    when = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(r.ended_s))
    attempts = ",".join(f"{attempt.replica}:{attempt.verdict}" for attempt in r.attempts)
    line = (
        f"{when} control INFO request {r.id} {r.status} {r.outcome} reason={r.reason or '-'} "
        f"tenant={r.tenant or '-'} model={r.model or '-'} queue_s={r.queue_s:.3f} "
        f"duration_s={r.duration_s:.3f} input_tokens={r.input_tokens} "
        f"output_tokens={r.output_tokens} attempts={attempts or '-'}"
    )
    return f"{line if line.isprintable() else printable(line)}\n".encode()


def write(
    records: list[RequestRecord], counts: Counter[str], *, as_json: bool, fd: int = 2
) -> None:
    left = len(records)
    try:
        for lines in _pipefuls(map(json_line if as_json else text_line, records)):
            data = b"".join(lines)
            while data:
                data = data[os.write(fd, data) :]
            counts["sent"] += len(lines)
            left -= len(lines)
    except OSError as error:
        counts["dropped"] += left
        raise Problem(
            f"request lines are being lost ({error.strerror}); check what reads standard error"
        ) from None


def _pipefuls(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    """The other processes write here too, and a pipe keeps only so much of a write together."""
    held: list[bytes] = []
    size = 0
    for line in lines:
        if held and size + len(line) > select.PIPE_BUF:
            yield held
            held, size = [], 0
        held.append(line)
        size += len(line)
    yield held
