"""Read an engine's replies without trusting their status, shape or size."""

import json
import math
from typing import Any

import msgspec

from backstay.engines.dialect import Fetch, NotReady, Reply

_MAX_QUOTE_CHARS = 120
_MAX_NUMBER = 2**53


def parse(body: bytes) -> Any:
    """The JSON value in `body`, or None if it holds none."""
    try:
        try:
            return msgspec.json.decode(body)
        except msgspec.DecodeError:
            return json.loads(body)  # takes NaN and lone surrogates
    except (ValueError, RecursionError):
        return None


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def reading(value: Any) -> float | None:
    """A finite number from 0 up, or None."""
    return float(value) if type(value) in (int, float) and 0 <= value < _MAX_NUMBER else None


def size(value: Any) -> int | None:
    """A capacity. Engines write 0 or -1 for one that they do not know."""
    return math.floor(reading(value) or 0) or None


def require(path: str, reply: Reply) -> bytes:
    """The body of a 200. Anything else raises NotReady."""
    if reply.status == 200:
        return reply.body
    answered = f"{path} answered {reply.status}"
    if reply.status in (401, 403):
        # The engine's own words are left out, because some repeat the key.
        raise NotReady(f"{answered}: set the replica's api_key to a key that the engine accepts")
    if reply.status == 404 or 300 <= reply.status < 400:
        raise NotReady(f"{answered}: check the replica's url, and its engine if one is set")
    said = _quote(reply.body)
    if reply.status == 503:
        raise NotReady(f"{answered}: {said or 'it is starting or stopping'}", loading=True)
    raise NotReady(f"{answered}: {said}" if said else answered)


def require_object(path: str, reply: Reply) -> dict[str, Any]:
    value = parse(require(path, reply))
    if not isinstance(value, dict):
        raise NotReady(f"{path} did not answer with a JSON object: check the replica's url")
    return value


async def get_object(fetch: Fetch, path: str) -> dict[str, Any]:
    return require_object(path, await fetch(path, None))


async def get_if_offered(fetch: Fetch, path: str) -> bytes:
    """The body of a route that may be absent or switched off, in which case it is empty."""
    reply = await fetch(path, None)
    return reply.body if reply.status == 200 else b""


def _quote(body: bytes) -> str:
    value = parse(body)
    places = (("error", "message"), ("error",), ("message",), ("detail",))
    said = next((text for keys in places if isinstance(text := dig(value, *keys), str)), "")
    return "".join(c if c.isprintable() else " " for c in said[:_MAX_QUOTE_CHARS]).strip()
