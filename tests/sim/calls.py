"""A simulated engine with clients attached, and the ways the tests call it."""

import asyncio
import contextlib
import json

import httpx
import openai

from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "How is the weather at sea?"}]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}},
    "required": ["city", "days"],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}]


class Sim:
    def __init__(self, server, http):
        self.server, self.http = server, http
        self.stats, self.set_fault = server.stats, server.set_fault

    @property
    def openai(self):
        return openai.AsyncOpenAI(
            base_url=f"{self.server.url}/v1", api_key="x", max_retries=0, http_client=self.http
        )

    async def post(self, **fields):
        return await self.http.post(CHAT, json={"messages": ASK, "temperature": 0} | fields)

    async def chat(self, **fields):
        return (await self.post(**fields)).raise_for_status().json()

    async def text(self, **fields):
        return (await self.chat(**fields))["choices"][0]["message"]["content"]

    async def events(self, **fields):
        return events_of((await self.post(stream=True, **fields)).raise_for_status())

    async def open_stream(self, **fields):
        """An endless answer, still under way."""
        body = {"messages": ASK, "stream": True, "ignore_eos": True} | fields
        return await self.http.send(self.http.build_request("POST", CHAT, json=body), stream=True)

    async def send_raw(self, **fields):
        body = json.dumps({"messages": ASK} | fields).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        writer.write(b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (CHAT.encode(), len(body)))
        writer.write(body)
        return reader, writer


@contextlib.asynccontextmanager
async def running(**settings):
    fast = {"token_gap_s": 0, "prefill_tokens_per_s": 1e9}
    async with (
        SimServer(SimSettings(**fast | settings)) as server,
        httpx.AsyncClient(base_url=server.url, trust_env=False, verify=False, timeout=30) as http,
    ):
        yield Sim(server, http)


def events_of(reply):
    data = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
    return [text if text == "[DONE]" else json.loads(text) for text in data]


def choices_of(events):
    return [choice for e in events if e != "[DONE]" for choice in e.get("choices", ())]


def pieces_of(events, key="content"):
    return [text for choice in choices_of(events) if (text := choice["delta"].get(key))]


def finishes_of(events):
    return [choice["finish_reason"] for choice in choices_of(events) if choice["finish_reason"]]


def after(prefix, **fields):
    return [*ASK, {"role": "assistant", "content": prefix, **fields}]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)
