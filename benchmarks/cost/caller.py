"""One keep-alive HTTP caller, which hands each reply's bytes to a check."""

import asyncio
from typing import Protocol, cast

import httptools

from benchmarks.cost.verify import BadReply


class Check(Protocol):
    def feed(self, data: bytes) -> None: ...

    def finish(self) -> None: ...


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._ended: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, request: bytes, check: Check) -> asyncio.Future[None]:
        self._check, self._status, self._refusal = check, 0, b""
        self._ended = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._ended

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._fail(f"malformed HTTP: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("the connection closed before the reply ended")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self._status != 200:
            self._refusal = (self._refusal + body)[:200]
            return
        try:
            self._check.feed(body)
        except BadReply as bad:
            self._fail(str(bad))

    def on_message_complete(self) -> None:
        if self._status != 200:
            self._fail(f"status {self._status}: {self._refusal!r}")
        elif self._ended and not self._ended.done():
            self._ended.set_result(None)
        if not self._parser.should_keep_alive():
            self.transport.close()

    def _fail(self, reason: str) -> None:
        if self._ended and not self._ended.done():
            self._ended.set_exception(BadReply(reason))
        self.transport.close()


class Caller:
    def __init__(self, port: int) -> None:
        self._port = port
        self._connection: _Connection | None = None

    async def call(self, request: bytes, check: Check) -> None:
        """Raises BadReply unless a whole reply with status 200 passes the check."""
        if self._connection is None or self._connection.transport.is_closing():
            loop = asyncio.get_running_loop()
            try:
                _, self._connection = await loop.create_connection(
                    _Connection, "127.0.0.1", self._port
                )
            except OSError as error:
                raise BadReply(f"no connection: {error}") from None
        await self._connection.send(request, check)
        check.finish()

    def close(self) -> None:
        if self._connection:
            self._connection.transport.abort()
