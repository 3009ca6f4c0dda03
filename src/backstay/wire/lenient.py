"""JSON as engines and clients really write it.

msgspec is fast but refuses `NaN`, `Infinity` and lone surrogates. `json` takes them.
"""

import json
import re
from typing import Any

import msgspec
from msgspec import Raw

_decode_any = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_scan = json.JSONDecoder().raw_decode
_COLON = re.compile(r"\s*:\s*")
_BEFORE_KEY = re.compile(r"\s*[{,]\s*")


def loads(data: bytes | Raw) -> Any:
    """Raises ValueError or RecursionError."""
    try:
        return _decode_any(data)
    except ValueError:
        return json.loads(bytes(data).decode())


def dumps(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


def split_fields(data: bytes) -> dict[str, Raw]:
    """An object's values, each with its own bytes. Of two equal keys the last counts.

    Raises ValueError or RecursionError, or TypeError if the JSON is not an object.
    """
    try:
        return _decode_fields(data)
    except ValueError:
        text = data.decode("utf-8-sig")
    if not isinstance(json.loads(text), dict):
        raise TypeError
    fields, position = {}, 0
    while (gap := _BEFORE_KEY.match(text, position)) and text[gap.end()] == '"':
        key, position = _scan(text, gap.end())
        colon = _COLON.match(text, position)
        assert colon  # json.loads took the whole text
        position = _scan(text, colon.end())[1]
        key.encode()  # a key with a lone surrogate could not be written out again
        fields[key] = Raw(text[colon.end() : position].encode())
    return fields
