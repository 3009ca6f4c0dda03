"""Asks a Backstay for a real completion from outside, and alerts when it gives none."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec

from backstay.config.alerts import Alerts
from backstay.ledger.alerting import conditions, posting
from backstay.ledger.alerting.courier import Courier

_MOST_BYTES = 4 * 2**20
_Reply = TypeVar("_Reply")


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None = None
    key: str = field(default="", repr=False)
    timeout_s: float = 30
    is_chat: bool = True


class Result(msgspec.Struct):
    ok: bool
    time_s: float
    duration_s: float
    model: str | None
    error: str


class _Failed(Exception):
    pass


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _Said(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None
    text: str | None = None
    message: _Said = msgspec.field(default_factory=_Said)


class _Completion(msgspec.Struct):
    choices: list[_Choice]


async def probe(target: Target) -> Result:
    began_s, timer_s, model, error = time.time(), time.monotonic(), target.model, ""
    try:
        async with asyncio.timeout(target.timeout_s), posting.client() as http:
            if target.key:
                http.headers["authorization"] = f"Bearer {target.key}"
            model = model or await _first_model(http, target)
            await _complete(http, target, model)
    except _Failed as failure:
        error = str(failure)
    except TimeoutError:
        error = f"it did not answer within {target.timeout_s:g} s"
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as failure:
        error = posting.why_failed(failure)
    return Result(not error, began_s, time.monotonic() - timer_s, model, error)


async def watch(
    target: Target,
    config: Alerts,
    *,
    every_s: float,
    failures: int,
    path: Path | None,
    show: Callable[[Result], None],
) -> None:
    """Until cancelled. It alerts after `failures` in a row, and resolves at the next success."""
    config = config.model_copy(update={"source": config.source or target.url})
    courier, failed = Courier(lambda: config, path, time.time), 0
    await courier.load()
    delivering = asyncio.create_task(courier.run())
    try:
        while True:
            show(result := await probe(target))
            failed = 0 if result.ok else failed + 1
            if failed >= failures:
                await courier.update([conditions.probe_failed(config, target.url, result.error)])
            else:
                await courier.update([], keeps=lambda alert: not result.ok)
            await asyncio.sleep(max(0, every_s - result.duration_s))
    finally:
        delivering.cancel()


async def _first_model(http: httpx.AsyncClient, target: Target) -> str:
    if models := (await _ask(http, f"{target.url}/v1/models", None, _Models)).data:
        return models[0].id
    raise _Failed("it lists no model")


async def _complete(http: httpx.AsyncClient, target: Target, model: str) -> None:
    # A new prompt each time, which no cache can answer.
    prompt = f"Count upwards from {secrets.randbelow(10**9)}:"
    body: dict[str, Any] = {"model": model, "max_tokens": 8, "temperature": 0}
    if target.is_chat:
        path, body["messages"] = "chat/completions", [{"role": "user", "content": prompt}]
    else:
        path, body["prompt"] = "completions", prompt
    choices = (await _ask(http, f"{target.url}/v1/{path}", body, _Completion)).choices
    if not any(
        c.finish_reason in ("stop", "length") and any((c.text, *msgspec.structs.astuple(c.message)))
        for c in choices
    ):
        raise _Failed("its answer is empty or unfinished")


async def _ask(http: httpx.AsyncClient, url: str, body: object, kind: type[_Reply]) -> _Reply:
    content = bytearray()
    async with http.stream("POST" if body else "GET", url, json=body) as reply:
        async for part in reply.aiter_bytes():
            content += part
            if len(content) > _MOST_BYTES:
                raise _Failed("its reply is far too long")
    if reply.status_code != 200:
        code = re.search(rb'"code": ?"([a-z_]{1,40})"', content)
        mend = " (set BACKSTAY_PROBE_KEY to a tenant's key)" if reply.status_code == 401 else ""
        raise _Failed(
            f"it answered {reply.status_code} {code[1].decode() if code else ''}".strip() + mend
        )
    if "x-backstay-fallback" in reply.headers:
        raise _Failed("a fallback answered, and not the model")
    if reply.headers.get("x-backstay-cache", "miss") != "miss":
        raise _Failed("the cache answered, and not the model")
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _Failed("its reply is not an OpenAI API's") from None
