"""A proxy in front of a real engine that breaks off one stream at a chosen event."""

import asyncio
import json
import re
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import httpx

_LEAD_BYTE = re.compile(rb"[\xc2-\xf4]")


@dataclass
class Passed:
    """A streamed request, and the whole events of its answer that got through."""

    request: dict
    stream: str = ""


@dataclass
class Cutter:
    engine: httpx.AsyncClient
    url: str = ""
    cut_after: int | None = None  # events of the next stream
    passed: list[Passed] = field(default_factory=list)

    async def serve(self, reader, writer):
        # Python 3.11 logs a handler that ends in a cancellation, as idle ones do at exit.
        with suppress(EOFError, OSError, httpx.TransportError, asyncio.CancelledError):
            while await self._relay(reader, writer):
                pass
        writer.close()

    async def _relay(self, reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        method, path, _ = head.split(" ", 2)
        length = re.search(r"content-length: *(\d+)", head, re.IGNORECASE)
        body = await reader.readexactly(int(length[1]) if length else 0)
        headers = {"content-type": "application/json"}
        async with self.engine.stream(method, path, content=body, headers=headers) as reply:
            kind = reply.headers.get("content-type", "application/json")
            status = f"HTTP/1.1 {reply.status_code} X\r\ncontent-type: {kind}\r\n"
            writer.write(f"{status}transfer-encoding: chunked\r\n\r\n".encode())
            if "event-stream" not in kind:
                _send(writer, await reply.aread())
            elif not await self._relay_events(reply, writer, Passed(json.loads(body))):
                return False
        writer.write(b"0\r\n\r\n")
        return True

    async def _relay_events(self, reply, writer, passed):
        left, self.cut_after, rest = self.cut_after, None, b""
        self.passed.append(passed)
        async for data in reply.aiter_bytes():
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                if left == 0:
                    # Some of the next event gets through, up to the inside of a character if any.
                    lead = _LEAD_BYTE.search(event)
                    _send(writer, event[: lead.end() if lead else len(event) // 2])
                    return False
                left = left and left - 1
                passed.stream += event.decode() + "\n\n"
                _send(writer, event + b"\n\n")
        return True


def _send(writer, data):
    if data and not writer.is_closing():
        writer.write(b"%x\r\n%b\r\n" % (len(data), data))


@asynccontextmanager
async def cutting(engine_url):
    fresh = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=engine_url, timeout=300, limits=fresh, trust_env=False
    ) as engine:
        cutter = Cutter(engine)
        server = await asyncio.start_server(cutter.serve, "127.0.0.1", 0)
        cutter.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield cutter
        finally:
            server.close()
