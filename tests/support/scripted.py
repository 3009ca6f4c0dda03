"""An engine whose every byte a test chooses, and whose answers end only when the test says."""

import asyncio
import json
import socket
import struct

DONE = b"data: [DONE]\n\n"


def event(value, name=None):
    data = json.dumps(value, ensure_ascii=False).encode()
    return (f"event: {name}\n".encode() if name else b"") + b"data: %b\n\n" % data


def delta(content=None, finish=None, index=0, **more):
    change = more if content is None else {"content": content, **more}
    choice = {"index": index, "delta": change, "finish_reason": finish}
    return event({"id": "c1", "object": "chat.completion.chunk", "choices": [choice]})


def completion(content="hello", finish="stop", prompt_tokens=5, completion_tokens=1):
    message = {"role": "assistant", "content": content}
    return {
        "id": "c1",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens},
    }


class Exchange:
    """One request that reached the engine."""

    def __init__(self, path, headers, body, writer):
        self.path, self.headers, self.body, self.writer = path, headers, body, writer
        self.closed = asyncio.Event()  # the gateway hung up

    @property
    def json(self):
        return json.loads(self.body)

    def reply(self, body=None, status=200, kind="application/json"):
        body = completion() if body is None else body
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"HTTP/1.1 {status} X\r\ncontent-type: {kind}\r\ncontent-length: {len(data)}\r\n\r\n"
        self.writer.write(head.encode() + data)

    def begin(self, *pieces):
        self.writer.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
            b"transfer-encoding: chunked\r\n\r\n"
        )
        self.send(*pieces)

    def send(self, *pieces):
        for piece in pieces:
            self.writer.write(b"%x\r\n%b\r\n" % (len(piece), piece))

    def end(self, *pieces):
        self.send(*pieces)
        self.writer.write(b"0\r\n\r\n")

    def stream(self, *pieces):
        self.begin()
        self.end(*pieces)

    def reset(self):
        sock = self.writer.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()


class ScriptedEngine:
    """With `answer`, each request is handed to it. Without, a test takes them with `next`."""

    def __init__(self, answer=None, models=("sim",), context_tokens=None):
        self.answer = answer
        self.models, self.context_tokens = list(models), context_tokens
        self.seen = []
        self.polls = self.failing_polls = 0
        self.answers_polls = True
        self.health = 404
        self._arrivals = asyncio.Queue()
        self._writers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def next(self):
        return await asyncio.wait_for(self._arrivals.get(), 30)

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        exchange = None
        try:
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                exchange = Exchange(first.split()[1], headers, body, writer)
                self._route(first.split()[0], exchange)
        except (asyncio.IncompleteReadError, OSError):
            if exchange:
                exchange.closed.set()
            writer.close()

    def _route(self, method, exchange):
        if method == "POST":
            self.seen.append(exchange)
            (self.answer or self._arrivals.put_nowait)(exchange)
        elif not exchange.path.endswith("/v1/models"):
            exchange.reply({}, self.health if exchange.path == "/health" else 404)
        elif self.failing_polls:
            self.failing_polls -= 1
            exchange.reply({}, 500)
        elif self.answers_polls:
            self.polls += 1
            cards = [{"id": name, "max_model_len": self.context_tokens} for name in self.models]
            exchange.reply({"object": "list", "data": cards})
