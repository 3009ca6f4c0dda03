"""Requests that crash engines.

A crash counts against a request that had made no progress there, or was alone there. Suspects are
retried one to a replica, so that a second crash has one suspect. Two crashes quarantine the
request's fingerprint, for its tenant.
"""

from hashlib import sha256
from typing import NamedTuple

CRASHES = 2
QUARANTINE_S = 600.0
# A plain call shows no progress, so one that has run this long is taken to have made some.
PROBATION_S = 0.5
# A suspect with a long prefill, or silent reasoning, keeps the next one waiting no longer.
STREAM_PROBATION_S = 3.0
# A lost connection was a crash if polls find the replica down about then.
CONFIRMED_WITHIN_S = 1.0
TOGETHER_S = 0.1  # too soon for an engine to have read a resumed answer and died of it
_MOST_ENTRIES = 4096


class Entry(NamedTuple):
    tenant: str
    until_s: float


def is_suspect(*, tokens: int, is_stream: bool, ran_s: float, was_alone: bool) -> bool:
    return was_alone or (not tokens and (is_stream or ran_s < PROBATION_S))


def was_crash(lost_s: float, down_s: float, neighbours_down_s: list[float]) -> bool:
    """A node or zone that is lost whole was not crashed by one request."""

    def is_near(time_s: float) -> bool:
        return abs(time_s - lost_s) <= CONFIRMED_WITHIN_S

    return is_near(down_s) and not (neighbours_down_s and all(map(is_near, neighbours_down_s)))


class Quarantine:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}  # by fingerprint, oldest first

    def add(self, tenant: str, body: bytes | bytearray, now: float) -> None:
        self.entries[_fingerprint(tenant, body)] = Entry(tenant, now + QUARANTINE_S)
        if len(self.entries) > _MOST_ENTRIES:
            del self.entries[next(iter(self.entries))]

    def left_s(self, tenant: str, body: bytes | bytearray, now: float) -> float:
        """Zero for a request that is not in quarantine."""
        if not any(entry.tenant == tenant for entry in self.entries.values()):
            return 0.0
        entry = self.entries.get(_fingerprint(tenant, body))
        return max(0.0, entry.until_s - now) if entry else 0.0

    def sweep(self, now: float) -> None:
        self.entries = {key: entry for key, entry in self.entries.items() if entry.until_s > now}


def _fingerprint(tenant: str, body: bytes | bytearray) -> str:
    digest = sha256(tenant.encode() + b"\n")
    digest.update(body)
    return digest.hexdigest()[:16]
