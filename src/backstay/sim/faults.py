"""The faults that can be switched on, their options, and which requests each one strikes."""

import random
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

from backstay.records.problem import Problem

_SOME = ("rate", "count")
OPTIONS: dict[str, tuple[str, ...]] = {
    "none": (),
    "error": ("status", *_SOME),
    "queue_full": _SOME,
    "loading": (),
    "reset": ("after_tokens", *_SOME),
    "cut": ("after_tokens", "done", *_SOME),
    "abort": ("after_tokens", *_SOME),
    "stream_error": ("after_tokens", "status", *_SOME),
    "hang": (),
    "livelock": (),
    "slow": ("factor",),
    "slow_first_token": ("delay_s", *_SOME),
    "wrong": (),
    "garbage": (),
    "crash": ("match",),
}
MID_ANSWER = frozenset({"reset", "cut", "abort", "stream_error"})


class Fault(msgspec.Struct, kw_only=True, eq=False):
    name: str = "none"
    rate: Annotated[float, Meta(ge=0, le=1)] = 1
    # Strikes left. None is without end.
    count: Annotated[int, Meta(ge=0)] | None = None
    after_tokens: Annotated[int, Meta(ge=0)] = 3
    status: Annotated[int, Meta(ge=400, le=599)] = 500
    done: bool = False
    factor: Annotated[float, Meta(gt=0, le=10_000)] = 10
    delay_s: Annotated[float, Meta(ge=0, le=86_400)] = 5
    match: str = ""

    def strikes(self, name: str) -> bool:
        """Whether this is the named fault and it hits now. Ask once for each request."""
        if name != self.name or self.count == 0 or random.random() >= self.rate:
            return False
        if self.count is not None:
            self.count -= 1
        return True


def parse_fault(name: object, options: Mapping[str, object]) -> Fault:
    if not isinstance(name, str) or name not in OPTIONS:
        raise Problem(f"fault {name!r} is unknown: choose {', '.join(OPTIONS)}")
    for option in options:
        if option not in OPTIONS[name]:
            known = ", ".join(OPTIONS[name]) or "none"
            raise Problem(f"fault {name} has no option {option!r}: it takes {known}")
    try:
        return msgspec.convert({**options, "name": name}, Fault, strict=False)
    except msgspec.ValidationError as error:
        raise Problem(f"fault {name} has a bad option: {error}") from None
