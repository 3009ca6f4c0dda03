"""Counts, tokens and latencies over any window, exactly, from totals that are kept as it goes.

A window includes its start and excludes its end. An end of infinity means now, and is quickest.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, func, select

from backstay.backends.database import add_rows
from backstay.ledger import periods, tables
from backstay.ledger.tables import MINUTE_S, PERIODS_S, SUMS
from backstay.records.request import RequestRecord

# `no_token` is how long a stream waited that failed, or was left, before its first.
Measure = Literal["first_token", "token_gap", "no_token"]
_UNANSWERED = ("bad", "cancelled")


class Scope(NamedTuple):
    """None is all of them."""

    tenant: str | None = None
    model: str | None = None
    version: str | None = None


class Total(NamedTuple):
    tenant: str
    model: str
    version: str
    outcome: str
    reason: str
    is_retry: bool
    requests: int
    input_tokens: int  # of requests that reached a replica
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


def at_most_ms(seconds: float) -> int:
    """Rounded up to whole milliseconds and two digits, so such a threshold is judged exactly."""
    ms = math.ceil(round(seconds * 1000, 6))
    step: int = 10 ** (len(str(ms)) - 2) if ms > 100 else 1
    return -(-ms // step) * step


def add(connection: Connection, records: list[RequestRecord]) -> None:
    sums: dict[tuple[Any, ...], list[int]] = {}
    waits: Counter[tuple[Any, ...]] = Counter()
    for r in records:
        minute_s = int((r.time_s + r.duration_s) // MINUTE_S) * MINUTE_S
        key = minute_s, r.tenant, r.model, r.version, r.outcome, r.reason, r.client_retry > 0
        if (own := sums.get(key)) is None:
            own = sums[key] = [0] * len(SUMS)
        own[0] += 1
        if r.attempts:
            own[1] += r.input_tokens
            own[2] += r.cached_tokens or 0
            own[3] += r.output_tokens
            own[4] += r.reasoning_tokens or 0
        if r.first_token_s is not None:
            waits["first_token", *key[:4], at_most_ms(r.first_token_s)] += 1
            if (gap_s := r.token_gap_s) is not None:
                waits["token_gap", *key[:4], at_most_ms(gap_s)] += 1
        elif r.stream and r.outcome in _UNANSWERED:
            waits["no_token", *key[:4], at_most_ms(r.duration_s)] += 1
    add_rows(
        connection,
        tables.totals,
        [(p, at // p * p, *key, *own) for (at, *key), own in sums.items() for p in PERIODS_S],
    )
    add_rows(
        connection,
        tables.latencies,
        [(m, p, at // p * p, *key, n) for (m, at, *key), n in waits.items() for p in PERIODS_S],
    )


def read(connection: Connection, scope: Scope, from_s: float, until_s: float) -> list[Total]:
    found: dict[tuple[Any, ...], list[int]] = {}
    for table, within in _sources(connection, tables.totals, scope, from_s, until_s):
        c = table.c
        keys: list[Any] = [c.tenant, c.model, c.version, c.outcome, c.reason]
        if table is tables.requests:
            keys.append(c.client_retry > 0)
            sums = [func.count(), *(func.sum(c[n]).filter(c.attempts != "[]") for n in SUMS[1:])]
        else:
            keys.append(c.is_retry)
            sums = [func.sum(c[name]) for name in SUMS]
        for row in connection.execute(select(*keys, *sums).where(*within).group_by(*keys)):
            own = found.setdefault(tuple(row[: len(keys)]), [0] * len(SUMS))
            own[:] = [
                so_far + (more or 0) for so_far, more in zip(own, row[len(keys) :], strict=True)
            ]
    return [Total._make((*key, *own)) for key, own in sorted(found.items())]


def read_latencies(
    connection: Connection, measure: Measure, scope: Scope, from_s: float, until_s: float
) -> Counter[int]:
    """Streams, by `at_most_ms` of that time."""
    found: Counter[int] = Counter()
    for table, within in _sources(connection, tables.latencies, scope, from_s, until_s):
        if table is tables.requests:
            seconds = table.c["duration_s" if measure == "no_token" else f"{measure}_s"]
            if measure == "no_token":
                c = table.c
                within += c.stream.is_(True), c.first_token_s.is_(None), c.outcome.in_(_UNANSWERED)
            query = select(seconds).where(seconds.is_not(None), *within)
            found.update(map(at_most_ms, connection.scalars(query)))
        else:
            by = table.c.at_most_ms
            sums = select(by, func.sum(table.c.requests)).where(table.c.measure == measure, *within)
            found.update({row[0]: row[1] for row in connection.execute(sums.group_by(by))})
    return found


def _sources(
    connection: Connection, rolled: Table, scope: Scope, from_s: float, until_s: float
) -> Iterator[tuple[Table, list[ColumnElement[bool]]]]:
    edges_s = periods.align(connection, from_s), periods.align(connection, until_s)
    for period_s, first_s, last_s in periods.pieces(*edges_s):
        table = rolled if period_s else tables.requests
        time = table.c.from_s if period_s else table.c.ended_s
        within = [time >= first_s]
        if last_s < math.inf:
            within.append(time < last_s)
        if period_s:
            within.append(table.c.period_s == period_s)
        within += (table.c[name] == own for name, own in scope._asdict().items() if own is not None)
        yield table, within
