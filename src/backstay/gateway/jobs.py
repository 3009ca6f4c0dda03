"""What a worker process does. It reads jobs from its standard input, and exits when that closes."""

import os
import pickle
import struct
import sys
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Raw

from backstay.records.problem import Problem
from backstay.wire.apis import BY_PATH
from backstay.wire.body import Body, prompt_text, read_body
from backstay.wire.lenient import dumps, loads, split_fields
from backstay.wire.refusal import Refusal

if TYPE_CHECKING:
    from backstay.engines.tokenizer import Tokenizer

FRAME = struct.Struct("!QQ")  # the sizes of a pickle, and of the bytes that follow it
_COPIED_BYTES = 4096


def ping(data: bytes) -> None:
    pass


def read(data: bytes, path: bytes) -> tuple[Body, dict[str, slice]]:
    """A body, with its large fields given as places in `data` so that they are not sent back."""
    body, places = read_body(BY_PATH[path], data, scan_above_bytes=0), {}
    for name, raw in body.fields.items():
        if len(raw) > _COPIED_BYTES:
            start = data.index(bytes(raw))
            places[name], body.fields[name] = slice(start, start + len(raw)), Raw()
    return body, places


def flatten(data: bytes) -> bytes:
    """All of a request's text, as one JSON string."""
    return dumps(prompt_text(split_fields(data)))


def load(data: bytes, name: str) -> None:
    _tokenizer(name)


def count(data: bytes, name: str, is_chat: bool) -> tuple[int, bool]:
    """A request's tokens, and whether they were counted through the chat template."""
    tokenizer = _tokenizer(name)
    if is_chat and (tokens := tokenizer.count_chat(loads(data))) is not None:
        return tokens, True
    return tokenizer.count_text(prompt_text(split_fields(data))), False


@cache  # as many as the config names
def _tokenizer(name: str) -> "Tokenizer":
    from backstay.engines.tokenizer import Tokenizer

    return Tokenizer.load(name)


def serve() -> None:
    jobs, results = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's chatter must not enter the pipe
    while len(frame := jobs.read(FRAME.size)) == FRAME.size:
        head_size, data_size = FRAME.unpack(frame)
        job, args = pickle.loads(jobs.read(head_size))
        try:
            result = job(jobs.read(data_size), *args)
        except (Refusal, Problem) as error:
            result = error
        except Exception as error:
            result = RuntimeError(type(error).__name__)  # its message might quote a prompt
        reply = pickle.dumps(result)
        try:
            results.write(FRAME.pack(len(reply), 0) + reply)
            results.flush()
        except BrokenPipeError:
            os._exit(0)


if __name__ == "__main__":
    serve()
