"""Cuts a stream of bytes into whole server-sent events, each with its own bytes intact."""

import re

DONE = b"data: [DONE]\n\n"
MAX_EVENT_BYTES = 16 * 2**20

_BLANK_LINE = re.compile(rb"\r?\n\r?\n|\r\r")


class EventTooLarge(Exception):
    pass


class EventSplitter:
    """Only whole events come out, so a read that ends inside a character is never seen."""

    __slots__ = ("_rest",)

    def __init__(self) -> None:
        self._rest = bytearray()

    @property
    def is_between_events(self) -> bool:
        return not self._rest

    def feed(self, data: bytes) -> list[bytes]:
        rest = self._rest
        # Nearly every read is one event of one line (benchmarks/cost, streamed events).
        if not rest and data.find(b"\n") == len(data) - 2 and data.endswith(b"\n\n"):
            return [data]
        searched = max(0, len(rest) - 3)
        rest += data
        events, start = [], 0
        for end in [match.end() for match in _BLANK_LINE.finditer(rest, searched)]:
            events.append(bytes(rest[start:end]))
            start = end
        del rest[:start]
        if len(rest) > MAX_EVENT_BYTES:
            raise EventTooLarge
        return events

    def finish(self) -> list[bytes]:
        """The last event of a stream that ended after a whole line but without a blank one."""
        return self.feed(b"\n") if self._rest.endswith(b"\n") else []


def field(event: bytes, name: bytes) -> bytes | None:
    """The value of an event's `data` or other field, its lines joined."""
    prefix = name + b":"
    lines = [line[len(prefix) :].strip() for line in event.splitlines() if line.startswith(prefix)]
    return b"\n".join(lines) if lines else None
