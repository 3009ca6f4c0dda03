"""Makes up a value that fits a JSON schema, as a constrained decoder would."""

import math
import random
from typing import Any

from backstay.sim.refusal import Refusal
from backstay.sim.vocabulary import WORDS

_MAX_VALUES = 10_000
_MAX_DEPTH = 32
_MAX_STRING = 10_000
# Past this depth optional parts are left out, which ends a recursive schema.
_FULL_DEPTH = 4


def make_instance(schema: dict[str, Any], rng: random.Random) -> object:
    try:
        return _Maker(schema, rng).value(schema, 0)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise Refusal(400, f"The JSON schema cannot be followed: {error!r}") from None


class _Maker:
    def __init__(self, root: dict[str, Any], rng: random.Random) -> None:
        self._root = root
        self._rng = rng
        self._values = 0

    def value(self, schema: Any, depth: int) -> object:
        self._values += 1
        if self._values > _MAX_VALUES or depth > _MAX_DEPTH:
            raise ValueError(f"it needs over {_MAX_VALUES} values or {_MAX_DEPTH} levels")
        if schema is True:
            schema = {}
        if "$ref" in schema:
            target = self._root
            for key in schema["$ref"].split("/")[1:]:
                target = target[key]
            return self.value(target, depth + 1)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return self._rng.choice(schema["enum"])
        if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            if depth > _FULL_DEPTH and {"type": "null"} in options:
                return None
            return self.value(self._rng.choice(options), depth + 1)
        kind = schema.get("type", "object" if "properties" in schema else "string")
        return self._of_type(self._rng.choice(kind) if type(kind) is list else kind, schema, depth)

    def _of_type(self, kind: str, schema: dict[str, Any], depth: int) -> object:
        match kind:
            case "object":
                return {
                    name: self.value(part, depth + 1)
                    for name, part in schema.get("properties", {}).items()
                    if depth <= _FULL_DEPTH or name in schema.get("required", ())
                }
            case "array":
                wanted = self._rng.randint(1, 3) if depth <= _FULL_DEPTH else 0
                size = min(max(wanted, schema.get("minItems", 0)), schema.get("maxItems", math.inf))
                return [self.value(schema.get("items", {}), depth + 1) for _ in range(size)]
            case "string":
                least = schema.get("minLength", 0)
                if least > _MAX_STRING:
                    raise ValueError(f"it needs a string of over {_MAX_STRING} characters")
                text = " ".join(self._rng.choices(WORDS, k=4))
                return text.ljust(least, "x")[: schema.get("maxLength")]
            case "integer" | "number":
                return self._number(schema, whole=kind == "integer")
            case "boolean":
                return self._rng.random() < 0.5
            case "null":
                return None
        raise ValueError(f"{kind!r} is not a type")

    def _number(self, schema: dict[str, Any], *, whole: bool) -> float:
        low = schema.get("minimum", schema.get("exclusiveMinimum"))
        high = schema.get("maximum", schema.get("exclusiveMaximum"))
        if low is None:
            low = 0 if high is None else min(0, high - 100)
        if high is None:
            high = low + 100
        if not whole:
            return float(low + (high - low) * self._rng.randint(1, 7) / 8)
        first = math.floor(low) + 1 if "exclusiveMinimum" in schema else math.ceil(low)
        last = math.ceil(high) - 1 if "exclusiveMaximum" in schema else math.floor(high)
        return self._rng.randint(first, last)
