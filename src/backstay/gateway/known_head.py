"""Recognises a request's head that is, but for its length, the one before it.

A client sends the same head with each request on a connection. The same bytes would parse and be
screened the same way, so neither is done again (benchmarks/cost, 1 KB requests).
"""

import re

from msgspec.structs import replace

from backstay.gateway.call import Call

_LENGTH = re.compile(rb"\r\ncontent-length: ?([0-9]+)\r\n", re.IGNORECASE)
_MOST_BYTES = 4096
_MOST_DIGITS = 10
# These change how the body is framed, or what comes before it.
_FRAMING = (b"transfer-encoding", b"expect", b"upgrade")


class KnownHead:
    __slots__ = ("_after", "_before", "_digits_at", "_until", "call")

    def __init__(self, before: bytes, after: bytes, call: Call) -> None:
        self._before, self._after, self.call = before, after, call
        self._digits_at = len(before)
        self._until = len(before) + _MOST_DIGITS + len(after)

    def match(self, data: bytes) -> tuple[int, int]:
        """Where the body begins in `data`, and its length. Zeros if the head is another."""
        if data.startswith(self._before):
            end = data.find(self._after, self._digits_at, self._until)
            if end > 0 and (digits := data[self._digits_at : end]).isdigit():
                return end + len(self._after), int(digits)
        return 0, 0


def learn(data: bytes, call: Call) -> KnownHead | None:
    """`data` begins with the head that was parsed and screened into `call`."""
    end = data.find(b"\r\n\r\n", 0, _MOST_BYTES) + 4
    if end < 4 or not (call.keep_alive and call.declared_length and data[:1].isalpha()):
        return None
    found = _LENGTH.search(data, 0, end)
    if found is None or not call.headers.keys().isdisjoint(_FRAMING):
        return None
    return KnownHead(data[: found.start(1)], data[found.end(1) : end], replace(call))
