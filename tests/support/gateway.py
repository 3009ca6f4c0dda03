"""A gateway and its replicas inside the test's own event loop."""

import asyncio
import json
import socket
import time
from contextlib import AsyncExitStack

import httpx
import openai
import pytest

from backstay.config.schema import Config
from backstay.gateway.service import Gateway
from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings
from tests.support.scripted import ScriptedEngine

CHAT = "/v1/chat/completions"
PATIENCE_S = 30
_NO_CERTIFICATES = httpx.create_ssl_context(verify=False)  # loading them costs 20 ms a client


async def until(condition):
    deadline_s = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "gave up waiting"
        await asyncio.sleep(0.002)
    return value


def chat_body(text="Hello", **fields):
    return {"model": "sim", "messages": [{"role": "user", "content": text}], **fields}


def code(reply):
    return reply.status_code, reply.json()["error"]["code"]


def events(reply):
    """Each `data:` of a streamed reply, decoded, with `[DONE]` as that string."""
    lines = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def text_of(reply):
    chunks = [chunk for chunk in events(reply) if chunk != "[DONE]"]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    return "".join(
        choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices
    )


class Running:
    def __init__(self, gateway, port, records, client):
        self.gateway, self.port, self.records, self.client = gateway, port, records, client
        self.url = str(client.base_url).rstrip("/")
        self.status = gateway.status

    def chat(self, text="Hello", *, headers=None, **fields):
        """Sent at once; await it for the reply, or cancel it to hang up."""
        return self.post(CHAT, chat_body(text, **fields), headers)

    def post(self, path, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return asyncio.ensure_future(self.client.post(path, content=content, headers=headers))

    def openai(self, key="none"):
        return openai.AsyncOpenAI(base_url=self.url + "/v1", api_key=key, max_retries=0)

    async def connect(self, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(data)
        return reader, writer

    async def queued(self, count):
        await until(lambda: sum(lane.queued for lane in self.status().lanes) == count)

    async def settled(self):
        """Wait until every counter is back at zero."""
        await until(lambda: not any(self.counters()))

    def counters(self):
        status = self.status()
        yield from (status.requests_in_flight, status.body_bytes)
        for replica in status.replicas:
            yield from (replica.requests_in_flight, replica.tokens_in_flight)
            yield replica.breaker == "probing"
        for lane in status.lanes:
            yield from (lane.running, lane.queued)
        for tenant in status.tenants:
            yield from (tenant.requests_in_flight, tenant.users_in_flight)

    def verdicts(self, index=-1):
        return [(attempt.replica, attempt.verdict) for attempt in self.records[index].attempts]


class Lab:
    def __init__(self, stack):
        self._stack = stack
        self.gateways = []

    async def sim(self, *, tls=(), **settings):
        settings = {"token_gap_s": 0.001, "answer_tokens": 12, **settings}
        server = SimServer(SimSettings(**settings), "127.0.0.1", 0, *tls)
        return await self._stack.enter_async_context(server)

    async def scripted(self, answer=None, **options):
        return await self._stack.enter_async_context(ScriptedEngine(answer, **options))

    async def gateway(self, *engines, each=None, verify=None, **config):
        """Replicas are named a, b, c. An engine may be given as a dict of its config."""
        replicas = [
            {"name": name, **(each or {}), **(e if isinstance(e, dict) else {"url": e.url})}
            for name, e in zip("abcdefgh", engines, strict=False)
        ]
        config.setdefault("canary", {"enabled": False})
        config = Config.model_validate({"poll_interval": 0.05, **config, "replicas": replicas})
        records, sock = [], socket.create_server(("127.0.0.1", 0))
        port = sock.getsockname()[1]
        gateway = Gateway(config, secret=b"s" * 32, record=records.append)
        await gateway.start(sock)
        self._stack.push_async_callback(gateway.stop, 0)
        client = httpx.AsyncClient(
            base_url=f"{'https' if config.tls else 'http'}://127.0.0.1:{port}",
            timeout=PATIENCE_S,
            limits=httpx.Limits(max_connections=None),
            verify=verify or _NO_CERTIFICATES,
            trust_env=False,
        )
        running = Running(gateway, port, records, await self._stack.enter_async_context(client))
        self.gateways.append(running)
        await until(lambda: all(r.state != "unknown" for r in gateway.status().replicas))
        return running


@pytest.fixture
async def lab(caplog):
    """After every test, nothing may still be held, and nothing may have been logged as a bug."""
    async with AsyncExitStack() as stack:
        lab = Lab(stack)
        yield lab
    for running in lab.gateways:
        await running.settled()
    logged = caplog.get_records("call") + caplog.get_records("teardown")
    assert [record.getMessage() for record in logged if record.levelname == "ERROR"] == []
