"""Read one streamed chat answer as a caller would, and say how it ended."""

import json
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import httpx

from backstay.sim.replay_tally import Tally

MAX_READ_BYTES = 2**20  # one event, or one body that is not a stream

_NORMAL_FINISHES = ("stop", "length", "tool_calls", "function_call", "content_filter")
_TOKEN_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


class Broken(Exception):
    """An answer with no normal finish. The message is the cause, as a short code."""


async def read_json(response: httpx.Response) -> Any:
    """The body, or None if it is too long or not JSON."""
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_READ_BYTES:
            return None
    return _decode(body)


async def read_refusal(response: httpx.Response) -> str:
    """Such as `429 queue_full`. Engines put only a number in `code`, and then it is `400`."""
    code = _code(dig(await read_json(response), "error", "code"), "")
    return f"{response.status_code} {code}".strip()


async def read_answer(response: httpx.Response, sent_s: float, tally: Tally) -> None:
    """Tally the answer's token times and usage, or raise Broken."""
    finish = usage = last_token_s = None
    async with aclosing(_events(response)) as events:
        async for event in events:
            if event.get("error") or event.get("object") == "error":
                raise Broken(_code(dig(event, "error", "code"), "error_event"))
            choice = dig(event, "choices", 0)
            if any(dig(choice, "delta", name) for name in _TOKEN_FIELDS):
                now_s = time.monotonic()
                if last_token_s is None:
                    tally.first_token.add(now_s - sent_s)
                else:
                    tally.token_gap.add(now_s - last_token_s)
                last_token_s = now_s
            finish = dig(choice, "finish_reason") or finish
            usage = event.get("usage") or usage
    if finish not in _NORMAL_FINISHES:
        raise Broken(f"finish_{_code(finish, 'unknown')}" if finish else "no_finish")
    prompt, output = _tokens(usage, "prompt_tokens"), _tokens(usage, "completion_tokens")
    if prompt is not None and output is not None:
        tally.add_usage(prompt, output, _tokens(usage, "prompt_tokens_details", "cached_tokens"))


def dig(value: Any, *steps: str | int) -> Any:
    """What lies at this path in a JSON value of any shape, or None."""
    try:
        for step in steps:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


async def _events(response: httpx.Response) -> AsyncGenerator[dict[str, Any], None]:
    # httpx's own line reader has no bound, and also splits at U+2028 inside a token.
    pending = b""
    async for chunk in response.aiter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            name, _, data = line.partition(b":")
            if name == b"error":  # older llama.cpp
                raise Broken("error_event")
            if name == b"data" and data.strip() not in (b"", b"[DONE]"):
                if not isinstance(event := _decode(data), dict):
                    raise Broken("unreadable")
                yield event
        if len(pending) > MAX_READ_BYTES:
            raise Broken("unreadable")


def _decode(data: bytes | bytearray) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _code(value: object, otherwise: str) -> str:
    """A server's word, if it is safe to show."""
    safe = isinstance(value, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,39}", value)
    return str(value) if safe else otherwise


def _tokens(usage: object, *steps: str) -> int | None:
    count = dig(usage, *steps)
    return count if type(count) is int and 0 <= count < 2**32 else None
