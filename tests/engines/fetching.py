"""Ways for a dialect to reach an engine in tests: canned replies, or real HTTP."""

import json
from contextlib import asynccontextmanager

import httpx
import msgspec

from backstay.engines.dialect import Reply


class Canned:
    """Answers each path with its bytes, Reply, exception or JSON value, and any other with 404."""

    def __init__(self, routes):
        self.routes = routes
        self.asked = []
        self.sent = []

    async def __call__(self, path, body):
        self.asked.append(path)
        if body is not None:
            self.sent.append(body)
        answer = self.routes.get(path.partition("?")[0], Reply(404, b""))
        if isinstance(answer, Exception):
            raise answer
        if isinstance(answer, Reply):
            return answer
        return Reply(200, answer if isinstance(answer, bytes) else json.dumps(answer).encode())


@asynccontextmanager
async def over_http(url, key=None):
    headers = {"content-type": "application/json"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    async with httpx.AsyncClient(
        base_url=url, headers=headers, timeout=60, trust_env=False
    ) as client:

        async def fetch(path, body):
            reply = await client.request("GET" if body is None else "POST", path, content=body)
            return Reply(reply.status_code, reply.content)

        yield fetch


def raw(value):
    return msgspec.Raw(json.dumps(value).encode())


def raw_fields(**fields):
    return {name: raw(value) for name, value in fields.items()}


def listing(*cards, owner):
    return {"object": "list", "data": [{"owned_by": owner, **card} for card in cards]}


async def billed(fetch, path, **fields):
    """What the engine itself reports as the prompt's tokens, once it has answered."""
    reply = await fetch(path, json.dumps({"max_tokens": 1, **fields}).encode())
    assert reply.status == 200, reply.body
    return json.loads(reply.body)["usage"]["prompt_tokens"]
