"""What the control process tells the gateway: always the whole, so a lost one costs nothing."""

from msgspec import Struct

from backstay.records.drill import Injection

DRAIN = "drain"  # its key in a replica's exclusions


class Drain(Struct, frozen=True):
    since_s: float  # Unix time
    move: bool = False  # take its running requests elsewhere, rather than let them finish


class Rollback(Struct, frozen=True):
    version: str
    since_s: float  # Unix time


class Advice(Struct, frozen=True):
    number: int = 0  # the gateway ignores one that is no higher than the last
    drains: dict[str, Drain] = {}  # by replica name
    rollbacks: dict[str, Rollback] = {}  # by model name
    injection: Injection | None = None  # sent by itself, whatever the number, and never stored
