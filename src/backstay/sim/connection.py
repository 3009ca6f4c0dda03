"""One HTTP/1.1 connection to the simulated engine.

It sits directly on httptools because faults need the socket (a reset, a silence), and because
a step can then write its tokens without waking a task for each stream.
"""

import asyncio
import contextlib
import ipaddress
import json
import socket
import struct
from collections import deque
from collections.abc import Callable
from http.client import responses as PHRASES
from typing import NamedTuple, cast

import httptools
import msgspec

MAX_BODY_BYTES = 64 * 2**20
MAX_HEAD_BYTES = 256 * 2**10
_MAX_UNSENT_BYTES = 64 * 2**20
_MAX_PIPELINED = 16
_UPLOAD_SILENCE_S = 60


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict[str, str]
    body: bytes
    keep_alive: bool


class Reply(NamedTuple):
    status: int = 200
    body: bytes = b""
    content_type: str = "application/json"
    delay_s: float = 0


def to_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply(status, to_json(value))


class _TooLarge(Exception):
    pass


class Connection(asyncio.Protocol):
    """Hands over one request at a time; the next follows `reply` or `end_stream`."""

    def __init__(
        self,
        *,
        on_open: Callable[["Connection"], None],
        on_request: Callable[["Connection", Request], None],
        on_lost: Callable[["Connection"], None],
        server_name: str,
        idle_timeout_s: float,
    ) -> None:
        self._on_open, self._on_request, self._on_lost = on_open, on_request, on_lost
        self._server_name = server_name
        self._idle_timeout_s = idle_timeout_s
        self._parser = httptools.HttpRequestParser(self)
        self._pending: deque[Request] = deque()
        self._current: Request | None = None
        self._timer: asyncio.Handle | None = None
        self.on_message_begin()

    @property
    def is_loopback(self) -> bool:
        peer = self._transport.get_extra_info("peername")
        return bool(peer) and ipaddress.ip_address(peer[0].removeprefix("::ffff:")).is_loopback

    def reply(self, reply: Reply) -> None:
        if reply.delay_s:
            self._after(reply.delay_s, lambda: self.reply(reply._replace(delay_s=0)))
            return
        head = self._head(reply.status, reply.content_type, f"content-length: {len(reply.body)}")
        head_only = self._current is not None and self._current.method == "HEAD"
        self._write(head if head_only else head + reply.body)
        self._done()

    def begin_stream(self) -> None:
        self._write(
            self._head(200, "text/event-stream; charset=utf-8", "transfer-encoding: chunked")
        )

    def send(self, data: bytes) -> None:
        if data:
            self._write(b"%x\r\n%b\r\n" % (len(data), data))
            if self._transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
                self.reset()

    def end_stream(self, data: bytes) -> None:
        self.send(data)
        self._write(b"0\r\n\r\n")
        self._done()

    def close(self) -> None:
        self._transport.close()

    def drop(self) -> None:
        self._transport.abort()

    def reset(self) -> None:
        # With a linger time of zero, closing sends RST in place of FIN.
        if (sock := self._transport.get_extra_info("socket")) is not None:
            with contextlib.suppress(OSError, ValueError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._after(_UPLOAD_SILENCE_S, self.close)
        self._on_open(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._on_lost(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
            if self._in_head:
                self._unparsed_head_bytes += len(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if isinstance(error.__context__, _TooLarge):
                self._refuse(413, str(error.__context__))
            else:
                self._refuse(400, "Invalid HTTP request received.")
            return
        if self._unparsed_head_bytes > 2 * MAX_HEAD_BYTES or len(self._pending) > _MAX_PIPELINED:
            self._refuse(413, "Too much was sent ahead of an answer.")
        elif self._current is None:
            self._next(_UPLOAD_SILENCE_S)

    def on_message_begin(self) -> None:
        self._url = b""
        self._headers: dict[str, str] = {}
        self._body: list[bytes] = []
        self._in_head = True
        self._head_bytes = self._unparsed_head_bytes = self._body_bytes = 0

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value))
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        self._in_head = False
        self._check_body(int(self._headers.get("content-length", 0)))
        if self._headers.get("expect", "").lower() == "100-continue" and self._current is None:
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._body_bytes += len(body)
        self._check_body(self._body_bytes)
        self._body.append(body)

    def on_message_complete(self) -> None:
        path, _, query = self._url.decode("latin-1").partition("?")
        method, keep_alive = self._parser.get_method().decode(), self._parser.should_keep_alive()
        body, self._body = b"".join(self._body), []
        self._pending.append(Request(method, path, query, self._headers, body, keep_alive))

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD_BYTES:
            raise _TooLarge(f"The request's head is over {MAX_HEAD_BYTES} bytes.")

    def _check_body(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise _TooLarge(f"The request's body is over {MAX_BODY_BYTES} bytes.")

    def _refuse(self, status: int, message: str) -> None:
        if self._current is None:
            self.reply(Reply(status, message.encode(), "text/plain; charset=utf-8"))
        else:
            self.close()

    def _next(self, patience_s: float) -> None:
        if not self._pending:
            self._after(patience_s, self.close)
        elif not self._transport.is_closing():
            self._stop_timer()
            self._current = self._pending.popleft()
            self._on_request(self, self._current)

    def _done(self) -> None:
        finished, self._current = self._current, None
        if finished is None or not finished.keep_alive:
            self.close()
        elif self._pending:
            # Not at once: the caller may be in the middle of a step.
            self._after(0, lambda: self._next(self._idle_timeout_s))
        else:
            self._next(self._idle_timeout_s)

    def _head(self, status: int, content_type: str, framing: str) -> bytes:
        closing = "" if self._current and self._current.keep_alive else "connection: close\r\n"
        return (
            f"HTTP/1.1 {status} {PHRASES.get(status, 'Error')}\r\nserver: {self._server_name}\r\n"
            f"content-type: {content_type}\r\n{framing}\r\n{closing}\r\n"
        ).encode()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _after(self, delay_s: float, action: Callable[[], None]) -> None:
        self._stop_timer()
        self._timer = asyncio.get_running_loop().call_later(delay_s, action)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
