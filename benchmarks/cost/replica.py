"""A mock vLLM replica that costs little CPU and shares no code with any gateway."""

import asyncio
import json
import time
from typing import cast

import httptools
import msgspec

from benchmarks.cost import vllm_metrics, workload
from benchmarks.cost import vllm_shapes as shapes
from benchmarks.cost.pacer import MAX_UNREAD_TOKENS, OPENING_GAP_S, Pacer

ANSWER_DELAY_S = 0.016


class _Message(msgspec.Struct):
    content: str


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Request(msgspec.Struct):
    messages: list[_Message] = []
    prompt: str = ""
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def texts(self) -> list[str]:
        return [message.content for message in self.messages] or [self.prompt]


_decode = msgspec.json.Decoder(_Request).decode
_NOT_FOUND = shapes.reply('{"detail":"Not Found"}', "404 Not Found")
_FIXED = {
    b"/health": shapes.reply(""),
    b"/version": shapes.reply(json.dumps({"version": shapes.VERSION})),
    b"/v1/models": shapes.reply(shapes.models()),
}


class Replica:
    def __init__(self, pacer: Pacer) -> None:
        self.pacer = pacer
        self.running = self.kv_tokens = self.prompt_tokens = self.output_tokens = 0

    async def listen(self) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        return await loop.create_server(lambda: _Connection(self), "127.0.0.1", 0, backlog=4096)

    def metrics(self) -> bytes:
        page = vllm_metrics.page(
            running=self.running,
            kv_tokens=self.kv_tokens,
            prompt_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
        )
        return shapes.reply(page, kind="text/plain; version=0.0.4; charset=utf-8")


class _Answer:
    """One chat request, from its arrival to its last byte."""

    def __init__(self, replica: Replica, transport: asyncio.Transport, request: _Request) -> None:
        texts = request.texts()
        self._ticket = workload.ticket_of(texts[-1])
        self._prompt_tokens = workload.prompt_tokens(texts)
        self._replica, self._transport, self._sent = replica, transport, 0
        replica.running += 1
        replica.kv_tokens += self._prompt_tokens
        replica.prompt_tokens += self._prompt_tokens
        if request.stream:
            self._events = shapes.Events(self._ticket)
            self._with_usage = request.stream_options and request.stream_options.include_usage
            self._due_s = 0.0
            transport.write(shapes.STREAM_HEAD)
            replica.pacer.join(self._step)
        else:
            asyncio.get_running_loop().call_later(ANSWER_DELAY_S, self._send_whole)

    def _send_whole(self) -> None:
        if not self._transport.is_closing():
            body = shapes.completion(self._ticket, self._prompt_tokens)
            self._transport.write(shapes.reply(body))
            self._replica.output_tokens += workload.ANSWER_TOKENS
        self._release()

    def _step(self) -> bool:
        replica, pacer, write = self._replica, self._replica.pacer, self._transport.write
        if self._transport.is_closing():
            self._release()
            return False
        if self._sent - pacer.tokens_read.get(self._ticket, 0) >= MAX_UNREAD_TOKENS:
            return True
        if pacer.opening:
            if time.monotonic() < self._due_s:
                return True
            self._due_s = time.monotonic() + OPENING_GAP_S
        if not self._sent:
            write(shapes.chunk(self._events.role()))
        text = workload.token(self._ticket, self._sent)
        write(shapes.chunk(self._events.token(text, last=pacer.finishing)))
        self._sent += 1
        replica.kv_tokens += 1
        replica.output_tokens += 1
        if not pacer.finishing:
            return True
        if self._with_usage:
            write(shapes.chunk(self._events.usage(self._prompt_tokens, self._sent)))
        write(shapes.chunk("[DONE]") + shapes.STREAM_END)
        self._release()
        return False

    def _release(self) -> None:
        self._replica.running -= 1
        self._replica.kv_tokens -= self._prompt_tokens + self._sent


class _Connection(asyncio.Protocol):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            # smg tries gRPC and HTTP/2 first, to learn what kind of worker this is.
            self._transport.close()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path, body = self._url.partition(b"?")[0], b"".join(self._body)
        self._url, self._body = b"", []
        try:
            self._serve(path, body)
        except ValueError as error:
            refusal = {"error": {"message": str(error), "type": "BadRequestError", "code": 400}}
            self._transport.write(shapes.reply(json.dumps(refusal), "400 Bad Request"))

    def _serve(self, path: bytes, body: bytes) -> None:
        if path == b"/v1/chat/completions":
            _Answer(self._replica, self._transport, _decode(body))
        elif path == b"/tokenize":
            count = workload.prompt_tokens(_decode(body).texts())
            self._transport.write(shapes.reply(shapes.tokenized(count)))
        elif path == b"/metrics":
            self._transport.write(self._replica.metrics())
        else:
            self._transport.write(_FIXED.get(path, _NOT_FOUND))
