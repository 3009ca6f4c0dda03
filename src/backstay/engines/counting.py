"""Ask an engine to tokenize, without decoding the prompt or listing the tokens."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from backstay.engines.dialect import Fetch
from backstay.engines.replies import reading

T = TypeVar("T")


class _Tokenized(Struct):
    count: int | None = None
    tokens: Raw = Raw()


def pick(fields: Mapping[str, Raw], names: Iterable[str]) -> dict[str, Raw]:
    return {name: fields[name] for name in names if name in fields}


async def post(fetch: Fetch, path: str, body: Mapping[str, object], shape: type[T]) -> T | None:
    """The reply as `shape`, or None if it is a refusal or anything else."""
    reply = await fetch(path, msgspec.json.encode(body))
    try:
        return msgspec.json.decode(reply.body, type=shape) if reply.status == 200 else None
    except (ValueError, RecursionError):
        return None


async def count_tokens(fetch: Fetch, path: str, body: Mapping[str, object]) -> int | None:
    tokenized = await post(fetch, path, body, _Tokenized)
    if tokenized is None:
        return None
    if tokenized.count is not None:
        return None if reading(tokenized.count) is None else tokenized.count
    ids = bytes(tokenized.tokens)
    marks = ids.translate(None, b"0123456789 \t\r\n")
    if marks.replace(b",", b"") != b"[]":
        return None
    # n ids have n - 1 commas and two brackets.
    return len(marks) - 1 if ids[1:-1].strip() else 0
