"""Sends log lines to standard error from a thread, so that a stuck reader stalls no process."""

import contextlib
import json
import logging
import logging.handlers
import os
import queue
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

BACKLOG_LINES = 1024
FLUSH_S = 1.0


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # A message may quote an engine, whose text must not forge a line or drive the terminal.
        line = super().formatMessage(record)
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


class _JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {
            "time": when.replace("+00:00", "Z"),
            "level": record.levelname,
            "process": self._process,
            "message": record.getMessage(),
        }
        if request_id := getattr(record, "request_id", None):
            line["request_id"] = request_id
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, separators=(",", ":"))


@contextlib.contextmanager
def logging_as(process: str, level: int, *, as_json: bool = False) -> Iterator[None]:
    lines: queue.Queue[logging.LogRecord | None] = queue.Queue(BACKLOG_LINES)

    def write() -> None:
        while (record := lines.get()) is not None:
            # Not through sys.stderr, whose lock a stuck write would hold at exit.
            with contextlib.suppress(OSError):
                os.write(2, f"{record.msg}\n".encode(errors="backslashreplace"))

    handler = logging.handlers.QueueHandler(lines)
    layout = f"%(asctime)s {process} %(levelname)s %(message)s"
    text = _Formatter(layout, "%Y-%m-%dT%H:%M:%S%z")
    handler.setFormatter(_JsonFormatter(process) if as_json else text)
    logging.raiseExceptions = False  # a full backlog drops the line
    logging.getLogger().addHandler(handler)
    logging.getLogger("backstay").setLevel(level)
    writer = threading.Thread(target=write, name="log", daemon=True)
    writer.start()
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with contextlib.suppress(queue.Full):
            lines.put_nowait(None)
            writer.join(FLUSH_S)
