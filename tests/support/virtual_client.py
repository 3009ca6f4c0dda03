"""A light HTTP client for the virtual network, with keep-alive."""

import asyncio
import json
import re

import httptools

_TOKEN = re.compile(rb'"(?:content|text|reasoning|reasoning_content|arguments)": ?"[^"]')


class Reply:
    """It fills as bytes come. Await it for the end; it never raises. Times are since sending."""

    def __init__(self, loop):
        self.status_code = 0
        self.headers = {}
        self.body = bytearray()
        self.sent_s = loop.time()
        self.first_token_s = self.duration_s = None
        self.ending = None  # "whole", "cancelled", or "lost" if the connection went first
        self.on_change = None  # called with this reply after each read, and at its end
        self.connection = None
        self._loop, self._done = loop, loop.create_future()

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)

    def cancel(self):
        """Hang up."""
        if self.ending is None:
            self.connection.transport.abort()
            self._end("cancelled")

    def __await__(self):
        if not self._done.done():
            yield from asyncio.shield(self._done).__await__()
        return self

    def _take(self, data):
        self.body += data
        if self.first_token_s is None and _TOKEN.search(self.body):
            self.first_token_s = self._loop.time() - self.sent_s

    def _end(self, ending):
        self.ending, self.duration_s = ending, self._loop.time() - self.sent_s
        self.connection.reply = None
        self._done.set_result(None)
        if self.on_change:
            self.on_change(self)


class _Connection(asyncio.Protocol):
    def __init__(self, idle):
        self._idle = idle
        self._parser = httptools.HttpResponseParser(self)
        self.reply = self.transport = None
        self.idle_since_s = 0

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, exc):
        self._idle.pop(self, None)
        if self.reply:
            self.reply._end("lost")

    def data_received(self, data):
        assert self.reply, f"bytes came that nothing asked for: {data!r}"
        self._parser.feed_data(data)
        if self.reply and self.reply.on_change:
            self.reply.on_change(self.reply)

    def on_header(self, name, value):
        self.reply.headers[name.decode().lower()] = value.decode()

    def on_headers_complete(self):
        self.reply.status_code = self._parser.get_status_code()

    def on_body(self, data):
        self.reply._take(data)

    def on_message_complete(self):
        if self._parser.should_keep_alive():
            self._idle[self], self.idle_since_s = None, self.reply._loop.time()
            self.transport.read_bytes = None
        else:
            self.transport.close()
        self.reply._end("whole")


class Client:
    def __init__(self, loop, port):
        self._loop, self._port = loop, port
        self._idle = {}

    def send(self, method, path, body=b"", headers=None):
        reply, connection = Reply(self._loop), self._connection()
        reply.connection, connection.reply = connection, reply
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        head = f"{method} {path} HTTP/1.1\r\nhost: localhost\r\n{lines}content-length: {len(body)}"
        connection.transport.write(head.encode() + b"\r\n\r\n" + body)
        return reply

    def close_idle(self):
        while self._idle:
            self._idle.popitem()[0].transport.close()

    def _connection(self):
        while self._idle:
            connection = self._idle.popitem()[0]
            # An older one might be closed as idle while the request is on its way.
            is_fresh = self._loop.time() - connection.idle_since_s < 1
            if is_fresh and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        connection = _Connection(self._idle)
        self._loop.network.join(connection, self._port)
        return connection
