"""How an attempt ended. The breaker, the retry budget and the record all read this one value."""

from enum import StrEnum


class Verdict(StrEnum):
    OK = "ok"  # a normal finish
    REJECTED = "rejected"  # the engine refused the request itself, as with a 400
    MISSING = "missing"  # the engine lacks the model or the route; another replica may have it
    BUSY = "busy"  # the engine said that its queue is full
    FAILED = "failed"  # the engine answered with an error of its own
    BROKEN = "broken"  # the answer was cut, reset, aborted or unreadable
    UNREACHABLE = "unreachable"  # no connection could be made
    STALLED = "stalled"  # the whole replica stopped making tokens
    MOVED = "moved"  # the gateway took the request off a replica that it no longer uses
    OUTRUN = "outrun"  # the other attempt of a hedged request was quicker
    CANCELLED = "cancelled"  # the caller left, or the gateway stopped
    EXPIRED = "expired"  # the deadline passed


# Only these say anything against a replica's health.
FAILURES = frozenset({Verdict.FAILED, Verdict.BROKEN, Verdict.UNREACHABLE, Verdict.STALLED})
