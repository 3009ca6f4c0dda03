"""Turns a caller's bytes into calls, within the limits on heads and bodies."""

from collections.abc import Callable

import httptools
from msgspec.structs import replace

from backstay.gateway.call import BodyBudget, Call
from backstay.gateway.known_head import KnownHead, learn
from backstay.wire.refusal import Refusal, invalid

MAX_HEAD_BYTES = 64 * 2**10


class CallReader:
    """`on_head` may raise Refusal. `on_call` gets each whole call, or the first refused one."""

    __slots__ = (
        *("_budget", "_headers", "max_body_bytes", "_on_call", "_on_head", "_parser"),
        *(
            "_unexplained_bytes",
            "_upgrading",
            "_known",
            "_opening",
            "_owed_bytes",
            "call",
            "on_header",
        ),
    )

    def __init__(
        self,
        budget: BodyBudget,
        max_body_bytes: int,
        on_head: Callable[[Call], None],
        on_call: Callable[[Call], None],
    ) -> None:
        self._budget = budget
        self.max_body_bytes = max_body_bytes
        self._on_head = on_head
        self._on_call = on_call
        self._headers: dict[bytes, bytes] = {}
        # The parser fills the dict without entering Python, and the first of a name wins
        # (benchmarks/cost, 1 KB requests).
        self.on_header = self._headers.setdefault
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._unexplained_bytes = 0  # read since the last head or piece of body
        self._upgrading = False
        self._known: KnownHead | None = None
        self._opening = b""  # a read that begins with the head being parsed
        self._owed_bytes = 0  # of a body whose head was known, which the parser never sees
        self.call: Call | None = None  # the one that is part read

    def feed(self, data: bytes, is_first: bool) -> None:
        """`is_first` if no earlier call is waiting to be answered.

        After a refusal the rest is dropped, since the next request's start is unknown.
        """
        if self.call is None:
            if is_first and (known := self._known) is not None:
                body_at, length = known.match(data)
                if 0 < length <= self.max_body_bytes:
                    self.call, self._owed_bytes = replace(known.call), length
                    self._take_owed(data[body_at:])
                    return
            self._opening = data
        elif self._owed_bytes:
            self._take_owed(data)
            return
        self._parse(data)
        self._opening = b""

    def reconfigure(self, max_body_bytes: int) -> None:
        """A known head may no longer pass."""
        self.max_body_bytes, self._known = max_body_bytes, None

    def _take_owed(self, data: bytes) -> None:
        owed = self._owed_bytes
        try:
            self.on_body(data[:owed])
        except Refusal as refusal:
            self.refuse(refusal)
            return
        if len(data) < owed:
            self._owed_bytes -= len(data)
            return
        self._owed_bytes = 0
        self.on_message_complete()
        if len(data) > owed:
            self._parse(data[owed:])

    def _parse(self, data: bytes | memoryview) -> None:
        if self._parser is None:
            return
        room = MAX_HEAD_BYTES - self._unexplained_bytes
        if len(data) > room:  # so that the limit holds however the bytes were cut
            self._parse(memoryview(data)[:room])
            self._parse(memoryview(data)[room:])
            return
        self._unexplained_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(bytes(data[upgrade.args[0] :]))
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, Refusal):
                raise
            self.refuse(error.__context__)
        except httptools.HttpParserError as error:
            hint = " This port speaks http, not https." if data[:1] == b"\x16" else ""
            self.refuse(invalid(f"The request is not valid HTTP/1.1: {error}.{hint}"))
        else:
            # The parser gathers an unfinished header or trailer where no callback sees it.
            if self._unexplained_bytes >= MAX_HEAD_BYTES:
                self.refuse(_head_too_large())

    def refuse(self, refusal: Refusal) -> None:
        call = self.call or Call()
        self.close()
        call.refusal, call.keep_alive = refusal.with_traceback(None), False
        self._on_call(call)

    def close(self) -> None:
        if self.call is not None:
            self._budget.free(self.call)
        self._parser = self.call = self._known = None
        self._owed_bytes = 0

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and the parser then skips the body."""
        call = self.call
        assert call is not None
        if call.method == b"CONNECT":
            self.refuse(invalid("CONNECT is not supported."))
            return
        headers = dict(call.headers) | {b"upgrade": b"", b"content-length": call.declared_length}
        lines = b"".join(b"%b: %b\r\n" % line for line in headers.items() if line[1])
        self._parser = httptools.HttpRequestParser(self)
        self._parse(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (call.method, call.path, lines, rest))

    # The parser's callbacks, in the order that it calls them.

    def on_message_begin(self) -> None:
        self.call = Call()
        self._headers.clear()  # of the last request's trailers too

    def on_url(self, url: bytes) -> None:
        assert self.call is not None
        self.call.path += url

    def on_headers_complete(self) -> None:
        call, parser, raw = self.call, self._parser, self._headers
        assert call is not None and parser is not None
        self._unexplained_bytes = 0
        call.method = parser.get_method()
        self._upgrading = parser.should_upgrade()
        call.headers = {name.lower(): value.rstrip() for name, value in raw.items()}
        call.declared_length = call.headers.get(b"content-length", b"")
        opening, self._opening = self._opening, b""
        if not self._upgrading:
            call.speaks_chunks = parser.get_http_version() == "1.1"
            call.keep_alive = call.speaks_chunks and parser.should_keep_alive()
            self._on_head(call)
            self._known = learn(opening, call)

    def on_body(self, data: bytes) -> None:
        call = self.call
        assert call is not None
        self._unexplained_bytes = 0
        if call.held_bytes + len(data) > self.max_body_bytes:
            raise body_too_large(self.max_body_bytes)
        self._budget.take(call, len(data))
        if not call.body:
            call.body = data
        elif isinstance(call.body, bytearray):
            call.body += data
        else:
            call.body = bytearray(call.body) + data

    def on_message_complete(self) -> None:
        if not self._upgrading and (call := self.call) is not None:
            self.call = None
            self._on_call(call)


def body_too_large(most_bytes: int) -> Refusal:
    return Refusal("body_too_large", f"The body is larger than {most_bytes} bytes. Send less.")


def _head_too_large() -> Refusal:
    message = f"The request line and headers are larger than {MAX_HEAD_BYTES} bytes. Send fewer."
    return Refusal("headers_too_large", message)
