"""The bytes of HTTP/1.1 replies."""

import math
from http import HTTPStatus
from urllib.parse import quote

from backstay.wire.refusal import Refusal

JSON = b"content-type: application/json\r\n"
# x-accel-buffering stops an nginx in front of the gateway from holding events back.
EVENT_STREAM = (
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"cache-control: no-cache\r\nx-accel-buffering: no\r\n"
)
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
STATUS_LINES = {
    status: f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\n".encode()
    for status in range(200, 600)
}


def header(name: str, value: str) -> bytes:
    """One header line. Anything but plain ASCII in the value is percent-encoded."""
    return f"{name}: {quote(value, safe=' ,:/[]=@')}\r\n".encode()


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def refusal_headers(refusal: Refusal) -> bytes:
    wait_s = refusal.retry_after_s
    if wait_s is not None:
        return JSON + b"retry-after: %d\r\nretry-after-ms: %d\r\n" % (
            max(1, math.ceil(wait_s)),
            max(1, math.ceil(wait_s * 1000)),
        )
    if refusal.code == "session_turns":
        return JSON + b"x-should-retry: false\r\n"
    if refusal.code == "invalid_api_key":
        return JSON + b"www-authenticate: Bearer\r\n"
    return JSON
