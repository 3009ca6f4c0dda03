"""Keeps how long each replica worked, and on what."""

import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, select

from backstay.backends.database import insert_rows
from backstay.ledger import settings
from backstay.ledger.cost import tables
from backstay.ledger.cost.tables import BUSY, LONE_CANARIES, WORK
from backstay.ledger.tables import DAY_S, MINUTE_S
from backstay.records.request import FIXED_MESSAGE, RequestRecord
from backstay.records.status import GatewayStatus
from backstay.records.verdict import Verdict

_MINUTE_MS = MINUTE_S * 1000
_LONGEST_S = DAY_S  # of an attempt, only this much counts
_ANSWERED = frozenset({Verdict.OK, Verdict.CANCELLED, Verdict.EXPIRED})
_LOST_A_RACE = frozenset({Verdict.OUTRUN, Verdict.CANCELLED, Verdict.EXPIRED})
_SEEN = "canaries_seen"


class _Seen(NamedTuple):
    """A gateway's start, and its counters."""

    started_s: float
    counters: dict[str, tuple[int, int, int]]


_Sums = defaultdict[tuple[Any, ...], list[int]]
_Stretches = defaultdict[tuple[int, str], list[tuple[int, int]]]


def add(connection: Connection, records: list[RequestRecord]) -> None:
    """Time counts in the minutes in which it passed, and tokens where their attempt ended."""
    sums: _Sums = defaultdict(lambda: [0] * len(WORK))
    stretches: _Stretches = defaultdict(list)
    for r in records:
        for a in r.attempts:
            if a.began_s is None:  # as `timed_attempts`, without making a record
                began_s, ended_s = r.time_s + r.queue_s, r.time_s + r.duration_s
                input_tokens, output_tokens = r.input_tokens, r.output_tokens
            else:
                began_s = r.time_s + a.began_s
                ended_s = began_s + a.duration_s
                input_tokens, output_tokens = a.input_tokens, a.output_tokens
            if a is not r.attempts[-1]:
                model, part = "", "hedges" if a.verdict in _LOST_A_RACE else "retries"
            elif a.verdict in _ANSWERED and r.fallback != FIXED_MESSAGE:
                model, part = r.fallback or r.model, "answers"
            else:
                model, part = "", "failures"
            minute_s = int(ended_s // MINUTE_S) * MINUTE_S
            own = sums[minute_s, a.replica, model, part]
            own[0] += 1
            own[2] += input_tokens
            own[4] += output_tokens
            if r.cached_tokens and model:
                own[3] += min(r.cached_tokens, input_tokens)
            from_ms, until_ms = int((began_s - minute_s) * 1000), int((ended_s - minute_s) * 1000)
            if from_ms < 0:
                from_ms = max(from_ms, until_ms - _LONGEST_S * 1000)
                while from_ms < 0:
                    own[1] += until_ms
                    stretches[minute_s, a.replica].append((0, until_ms))
                    minute_s -= MINUTE_S
                    from_ms, until_ms = from_ms + _MINUTE_MS, _MINUTE_MS
                    own = sums[minute_s, a.replica, model, part]
            if from_ms < until_ms:
                own[1] += until_ms - from_ms
                stretches[minute_s, a.replica].append((from_ms, until_ms))
    if stretches:
        _add_busy_time(connection, stretches, sums)
    tables.add_by_minute(connection, tables.work, sums)


def _add_busy_time(connection: Connection, stretches: _Stretches, sums: _Sums) -> None:
    """Attempts overlap, across batches too, so each minute keeps the edges of its busy times."""
    c = tables.busy.c
    minutes_s = {minute_s for minute_s, _ in stretches}
    within = c.from_s.between(min(minutes_s), max(minutes_s))
    replicas = c.replica.in_({replica for _, replica in stretches})
    rows = connection.execute(select(tables.busy).where(within, replicas))
    known = {(minute_s, replica): edges for minute_s, replica, edges in rows}
    for key, own in stretches.items():
        packed = known.get(key, b"")
        edges = list(struct.unpack(f"<{len(packed) // 2}H", packed))
        before_ms = _length_ms(edges)
        for from_ms, until_ms in own:
            # An even place is outside every busy time, so it gets an edge.
            low, high = bisect_left(edges, from_ms), bisect_right(edges, until_ms)
            edges[low:high] = (from_ms, until_ms)[low & 1 : 2 - (high & 1)]
        sums[*key, "", BUSY][1] += _length_ms(edges) - before_ms
        known[key] = struct.pack(f"<{len(edges)}H", *edges)
    connection.execute(delete(tables.busy).where(within))
    connection.execute(delete(tables.busy).where(c.from_s < min(minutes_s) - _LONGEST_S))
    insert_rows(connection, tables.busy, [(*key, edges) for key, edges in known.items()])


def _length_ms(edges: list[int]) -> int:
    return sum(edges[1::2]) - sum(edges[::2])


def add_canaries(connection: Connection, gateway: GatewayStatus, now: float) -> None:
    """Canaries leave no record, so this adds what the gateway's counters have grown by."""
    started_s, seen = settings.load(connection, _SEEN, _Seen) or _Seen(0.0, {})
    counters = {
        replica.name: (c.sent, int(c.shared_s * 1000), int(c.alone_s * 1000))
        for replica in gateway.replicas
        if (c := replica.canary)
    }
    minute_s = int(now // MINUTE_S) * MINUTE_S
    sums: dict[tuple[Any, ...], list[int]] = {}
    for name, own in counters.items():
        before = seen.get(name, (0, 0, 0))
        if started_s != gateway.started_s or any(map(int.__lt__, own, before)):
            before = (0, 0, 0)
        if own != before:
            sent, shared_ms, alone_ms = map(int.__sub__, own, before)
            sums[minute_s, name, "", "canaries"] = [sent, shared_ms, 0, 0, 0]
            sums[minute_s, name, "", LONE_CANARIES] = [0, alone_ms, 0, 0, 0]
    if sums:
        tables.add_by_minute(connection, tables.work, sums)
        settings.store(connection, _SEEN, _Seen, _Seen(gateway.started_s, counters))
