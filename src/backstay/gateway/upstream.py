"""Pooled HTTP/1.1 connections to one replica."""

import asyncio
import ssl
from collections.abc import Callable
from time import monotonic
from typing import Protocol, cast
from urllib.parse import urlsplit

import httptools

from backstay import __version__
from backstay.config.schema import Replica, ReplicaTls
from backstay.engines.dialect import Reply
from backstay.records.drill import InjectedFault

CONNECT_TIMEOUT_S = 3.0
# Engines close an idle connection after 5 s, so ours must go first.
IDLE_S = 3.0
_STALE_WITHIN_S = 1.0
_JOINED_BYTES = 64 * 2**10
_MAX_HEAD_BYTES = 64 * 2**10
_MAX_FETCHED_BYTES = 32 * 2**20


class Receiver(Protocol):
    def on_data(self, data: bytes, complete: bool) -> None:
        """Some of the body. The connection's `status` and headers are known by now."""

    def on_lost(self, reason: str) -> None: ...


class Connection(asyncio.Protocol):
    __slots__ = (
        *("_complete", "_head_bytes", "_headers", "_keep_alive", "_parser", "_parts", "_pool"),
        *("_reused", "_shortcut", "_transport", "on_body", "on_header", "receiver"),
        *("shortcut", "since_s", "status"),
    )
    _transport: asyncio.Transport

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._headers: dict[bytes, bytes] = {}
        self._parts: list[bytes] = []
        # The parser fills these without entering Python (benchmarks/cost, 1 KB requests).
        self.on_header, self.on_body = self._headers.setdefault, self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        # The receiver may offer to take a read that is one whole chunk, framing and all. It is
        # asked only while the parser stands between chunks, and says whether it took the read.
        self.shortcut: Callable[[bytes], bool] | None = None
        self._shortcut: Callable[[bytes], bool] | None = None
        self._complete, self._keep_alive, self._reused = True, False, False
        self._head_bytes = 0
        self.receiver: Receiver | None = None
        self.status = 0
        self.since_s = 0.0  # when it was last sent on, or fell idle

    @property
    def is_closing(self) -> bool:
        return self._transport.is_closing()

    @property
    def was_stale(self) -> bool:
        """Whether its loss looks like the engine closing it as idle, just as it was reused."""
        silent = not self._head_bytes and not self.status
        return self._reused and silent and monotonic() - self.since_s < _STALE_WITHIN_S

    def send(self, receiver: Receiver, head: bytes, body: bytes) -> None:
        self.receiver, self.status = receiver, 0
        self._headers.clear()
        self._complete, self._head_bytes, self.since_s = False, 0, monotonic()
        if len(body) < _JOINED_BYTES:  # uvloop sends one buffer at once, and queues two
            self._transport.write(head + body)
        else:
            self._transport.writelines((head, body))

    def header(self, name: bytes) -> bytes | None:
        """`name` is in lower case."""
        headers = self._headers
        return headers.get(name) or next((headers[n] for n in headers if n.lower() == name), None)

    def pause(self, paused: bool) -> None:
        if not self._transport.is_closing():
            paused = paused or self._pool.fault == "hang"
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def suspend_shortcut(self) -> None:
        """The next read goes through the parser."""
        self._shortcut = None

    def release(self) -> None:
        """Done with the answer. Its last bytes may still be on their way."""
        self.receiver = self.shortcut = self._shortcut = None
        self._reused, self.since_s = True, monotonic()
        if not self._complete:
            self._pool.finishing.add(self)
        elif self._keep_alive and not self._transport.get_write_buffer_size():
            self._pool.idle[self] = None
        else:
            self.close()

    def close(self) -> None:
        """Closing is how an engine is told to stop generating."""
        self.receiver = self.shortcut = self._shortcut = None
        self._pool.forget(self)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pool.open.add(self)

    def data_received(self, data: bytes) -> None:
        shortcut = self._shortcut
        if shortcut is None or not shortcut(data):
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        self._shortcut = None
        if self._complete:  # nothing was asked for
            self.close()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail("it sent something that is not HTTP")
            return
        parts, receiver = self._parts, self.receiver
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.fail("its reply's headers are too large")
        elif parts or self._complete:
            last, body = parts[-1] if parts else b"", b"".join(parts)
            parts.clear()
            if receiver is not None:
                receiver.on_data(body, self._complete)
                if self.shortcut and last.endswith(b"\n\n") and data.endswith(last + b"\r\n"):
                    self._shortcut = self.shortcut
            elif self._complete:
                self._pool.forget(self)
                self.release()

    def connection_lost(self, exc: Exception | None) -> None:
        receiver = self.receiver
        self.receiver = self.shortcut = self._shortcut = None
        self._pool.forget(self)
        self._pool.open.discard(self)
        del self._parser  # it refers back to us
        if receiver is None:
            return
        framed = self.header(b"content-length") or self.header(b"transfer-encoding")
        if self.status and not framed and exc is None:
            self._complete, self._keep_alive = True, False
            receiver.on_data(b"", True)
        else:
            receiver.on_lost("it reset the connection" if exc else "it closed the connection")

    def fail(self, reason: str) -> None:
        receiver, self._reused = self.receiver, False
        self.close()
        if receiver is not None:
            receiver.on_lost(reason)

    # The parser's callbacks.

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.status = status if status >= 200 else 0
        self._keep_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._complete = self.status > 0


class Pool:
    """It holds no more connections than the replica had requests within the last `IDLE_S`."""

    def __init__(self, replica: Replica) -> None:
        url = urlsplit(replica.url)
        self._host = url.hostname or ""
        self._port = url.port or (443 if url.scheme == "https" else 80)
        self._tls = _client_context(replica.tls) if url.scheme == "https" else None
        self._prefix = url.path.encode()
        key = f"authorization: Bearer {replica.api_key}\r\n" if replica.api_key else ""
        self._headers = (
            f"host: {url.netloc}\r\nuser-agent: backstay/{__version__}\r\n{key}".encode()
        )
        self.idle: dict[Connection, None] = {}  # oldest first
        self.finishing: set[Connection] = set()
        self.open: set[Connection] = set()
        self.fault: InjectedFault = "none"

    def inject(self, fault: InjectedFault) -> None:
        """`kill` resets and refuses connections. `hang` reads nothing that they bring."""
        was, self.fault = self.fault, fault
        for connection in list(self.open):
            if fault == "kill":
                connection.fail("it reset the connection")
            elif "hang" in (was, fault):
                connection.pause(False)

    def head(self, path: bytes, body: bytes | None, headers: bytes = b"") -> bytes:
        if body is None:
            return b"GET %b%b HTTP/1.1\r\n%b\r\n" % (self._prefix, path, self._headers)
        return (
            b"POST %b%b HTTP/1.1\r\n%b%bcontent-type: application/json\r\n"
            b"content-length: %d\r\n\r\n" % (self._prefix, path, self._headers, headers, len(body))
        )

    def take(self, now: float) -> Connection | None:
        while self.idle:
            connection = self.idle.popitem()[0]
            if now - connection.since_s < IDLE_S and not connection.is_closing:
                return connection
            connection.close()
        return None

    async def connect(self) -> Connection:
        """Raises OSError."""
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self), self._host, self._port, ssl=self._tls
                )
        except UnicodeError:
            raise OSError("the host name is not valid") from None
        if connection.is_closing:
            raise ConnectionResetError("it closed the connection")
        if self.fault == "kill":
            connection.close()
            raise ConnectionRefusedError
        if self.fault == "hang":
            connection.pause(True)
        return connection

    async def fetch(self, path: str, body: bytes | None = None) -> Reply:
        """One whole reply, for polls and counts. Raises OSError; the caller bounds the wait."""
        connection = self.take(monotonic())
        while True:
            connection = connection or await self.connect()
            reply = _WholeReply(connection)
            connection.send(reply, self.head(path.encode(), body), body or b"")
            try:
                return await reply.done
            except BaseException as error:
                connection.close()
                if not (isinstance(error, OSError) and connection.was_stale):
                    raise
                connection = None

    def forget(self, connection: Connection) -> None:
        self.idle.pop(connection, None)
        self.finishing.discard(connection)

    def close_idle(self) -> None:
        for connection in (*self.idle, *self.finishing):
            connection.close()

    def sweep(self, now: float) -> None:
        for connection in (*self.idle, *self.finishing):
            if now - connection.since_s >= IDLE_S:
                connection.close()


class _WholeReply:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._body = bytearray()
        self.done: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    def on_data(self, data: bytes, complete: bool) -> None:
        self._body += data
        if len(self._body) > _MAX_FETCHED_BYTES:
            self.on_lost("its reply is too large")
        elif complete and not self.done.done():
            self.done.set_result(Reply(self._connection.status, bytes(self._body)))
            self._connection.release()

    def on_lost(self, reason: str) -> None:
        if not self.done.done():
            self.done.set_exception(ConnectionResetError(reason))


def explain(error: OSError) -> str:
    """Why a replica could not be reached, in words that are safe to show a caller."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its TLS certificate is not trusted; set the replica's tls.ca"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}); check the URL's scheme and the replica's tls"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if error.errno is None and isinstance(error, ConnectionResetError):
        return str(error) or "it closed the connection"
    return (error.strerror or "the connection failed").lower()


def _client_context(tls: ReplicaTls) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca)
    if not tls.verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context
