"""Judges each minute in which a tenant with promised throughput had demand.

A second is *owed* if a request within the promise waited all through it, or failed in it. A minute
is bad if its owed seconds were given less than the promise, and so was the minute as a whole.
It is also bad if its running answers were given less than they asked for, up to the promise.
Records come as requests end, so a minute is judged again whenever another one touches it.
"""

import json
import math
import struct
from collections import Counter, defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from sqlalchemy import BigInteger, Connection, LargeBinary, Text, delete, func, select

from backstay.backends.database import add_rows, insert_rows
from backstay.ledger import marks, periods
from backstay.ledger.tables import DAY_S, MINUTE_S, PERIODS_S, key, table, value
from backstay.ledger.totals import Scope
from backstay.records.request import OVER_QUOTA, RequestRecord

_LONGEST_S = DAY_S  # of a request, that counts
_OPEN_S = 2 * _LONGEST_S  # how long a minute can still be judged again
_ROUNDING_TOKENS = 1e-3
_ITS_OWN_DOING = OVER_QUOTA | {"request_quarantined"}
_GIVEN, _ASKED = attrgetter("given"), attrgetter("asked")
_SECONDS = struct.Struct(f"<{3 * MINUTE_S + 1}d")
# Below these, an answer's time is mostly that of reading its prompt.
_LEAST_TOKENS, _MOST_INPUT_PER_OUTPUT = 16, 25

open_minutes = table(
    "throughput_minutes",
    key("tenant"),
    key("from_s", BigInteger),
    value("seconds", LargeBinary),  # tokens given, owed and asked for in each; then the promise
    value("scopes", Text),  # a JSON list of the models and versions that it counts for
)

# An empty model or version is all of them, since one minute may count for several.
verdicts = table(
    "throughput_totals",
    key("period_s", BigInteger),
    key("from_s", BigInteger),
    *map(key, ("tenant", "model", "version")),
    value("good"),
    value("bad"),
)


class _Minute:
    def __init__(self, seconds: bytes = bytes(_SECONDS.size), scopes: str = "[]") -> None:
        numbers = list(_SECONDS.unpack(seconds))
        self.promised = numbers.pop()
        self.given, self.owed, self.asked = (
            numbers[at : at + MINUTE_S] for at in range(0, len(numbers), MINUTE_S)
        )
        self.scopes = {(model, version) for model, version in json.loads(scopes)}

    def stored(self) -> tuple[bytes, str]:
        seconds = _SECONDS.pack(*self.given, *self.owed, *self.asked, self.promised)
        return seconds, json.dumps(sorted(self.scopes))

    def merge(self, other: "_Minute") -> None:
        self.given = [own + more for own, more in zip(self.given, other.given, strict=True)]
        self.asked = [own + more for own, more in zip(self.asked, other.asked, strict=True)]
        self.promised = max(self.promised, other.promised)
        self.owed = list(map(max, self.owed, other.owed))
        self.scopes |= other.scopes

    def events(self) -> list[tuple[str, str, bool]]:
        """Each scope's model and version, and whether the minute is bad."""
        lack = sum(owed - given for owed, given in zip(self.owed, self.given, strict=True) if owed)
        whole_lack = max(self.owed) * MINUTE_S - sum(self.given)
        slow_lack = sum(min(asked, self.promised) for asked in self.asked) - sum(self.given)
        is_bad = max(min(lack, whole_lack), slow_lack) > _ROUNDING_TOKENS
        scopes = {(m, v) for own in self.scopes for m in ("", own[0]) for v in ("", own[1])}
        return [(model, version, is_bad) for model, version in scopes]


def add(connection: Connection, records: list[RequestRecord]) -> None:
    by_tenant: defaultdict[str, defaultdict[int, _Minute]] = defaultdict(
        lambda: defaultdict(_Minute)
    )
    for r in records:
        if r.promised and r.outcome != "malformed" and r.reason not in _ITS_OWN_DOING:
            _note(by_tenant[r.tenant], r)
    for tenant, minutes in by_tenant.items():
        _judge(connection, tenant, minutes)


def prune(connection: Connection, before_s: int) -> None:
    connection.execute(delete(open_minutes).where(open_minutes.c.from_s < before_s))
    minutes_s = max(before_s, marks.read(connection, marks.MINUTES_FROM))
    for period_s in PERIODS_S:
        until_s = minutes_s if period_s == MINUTE_S else before_s
        c = verdicts.c
        connection.execute(delete(verdicts).where(c.period_s == period_s, c.from_s < until_s))


def count(connection: Connection, scope: Scope, from_s: float, until_s: float) -> tuple[int, int]:
    """Good and bad minutes, one for each tenant. A minute is in the window that holds its start."""
    c, good, bad = verdicts.c, 0, 0
    query = select(func.sum(c.good), func.sum(c.bad)).where(
        c.model == (scope.model or ""), c.version == (scope.version or "")
    )
    if scope.tenant is not None:
        query = query.where(c.tenant == scope.tenant)
    edges_s = (_next_minute_s(periods.align(connection, at_s)) for at_s in (from_s, until_s))
    for period_s, first_s, last_s in periods.pieces(next(edges_s), next(edges_s)):
        piece = query.where(c.period_s == period_s, c.from_s >= first_s)
        row = connection.execute(piece.where(c.from_s < last_s) if last_s < math.inf else piece)
        more_good, more_bad = row.one()
        good, bad = good + int(more_good or 0), bad + int(more_bad or 0)
    return good, bad


def _next_minute_s(at_s: float) -> float:
    return at_s if at_s == math.inf else math.ceil(at_s / MINUTE_S) * MINUTE_S


def _note(minutes: defaultdict[int, _Minute], r: RequestRecord) -> None:
    """`minutes` are by their number since 1970."""
    ended_s = r.time_s + r.duration_s
    from_s, last = max(r.time_s, ended_s - _LONGEST_S), int(ended_s)
    for number in range(int(from_s) // MINUTE_S, last // MINUTE_S + 1):
        minutes[number].scopes.add((r.model, r.version))
        minutes[number].promised = max(minutes[number].promised, r.promised)
    # A plain call that did not finish has only a guess at its output, and delivered none.
    is_delivered = r.outcome == "good" or (r.first_token_s is not None and not r.fallback)
    tokens = r.output_tokens if is_delivered else 0
    if tokens:
        began_s = r.time_s + (r.queue_s if r.first_token_s is None else r.first_token_s)
        if began_s >= last:
            minutes[last // MINUTE_S].given[last % MINUTE_S] += tokens
        else:
            span_s = max(began_s, from_s), ended_s
            _spread(minutes, _GIVEN, tokens / (ended_s - began_s), *span_s)
            shows_pace = r.first_token_s is not None or (
                r.input_tokens <= tokens * _MOST_INPUT_PER_OUTPUT
            )
            if shows_pace and tokens >= _LEAST_TOKENS:
                _spread(minutes, _ASKED, r.promised_per_stream, *span_s)
    if r.queue_s >= 1 or r.outcome == "bad":
        for at in _owed_seconds(r, from_s, ended_s):
            owed = minutes[at // MINUTE_S].owed
            owed[at % MINUTE_S] = max(owed[at % MINUTE_S], r.promised)


def _spread(
    minutes: defaultdict[int, _Minute],
    seconds: Callable[[_Minute], list[float]],
    rate: float,
    from_s: float,
    until_s: float,
) -> None:
    first, last = int(from_s), int(until_s)
    for at in range(first, last):
        seconds(minutes[at // MINUTE_S])[at % MINUTE_S] += rate
    seconds(minutes[first // MINUTE_S])[first % MINUTE_S] -= rate * (from_s - first)
    seconds(minutes[last // MINUTE_S])[last % MINUTE_S] += rate * (until_s - last)


def _owed_seconds(r: RequestRecord, from_s: float, ended_s: float) -> list[int]:
    has_failed, seconds = r.outcome == "bad", list[int]()
    if r.provisioned:
        got_nothing = has_failed and r.first_token_s is None and not r.fallback
        until_s = ended_s if got_nothing else min(r.time_s + r.queue_s, ended_s)
        seconds += range(math.ceil(from_s), int(until_s))
    # Only a request that was beyond the promise may be turned away from a lane's queue.
    if has_failed and (r.provisioned or r.attempts or not r.lane):
        seconds.append(int(ended_s))
    return seconds


def _judge(connection: Connection, tenant: str, minutes: dict[int, _Minute]) -> None:
    c, changes = open_minutes.c, Counter[tuple[int, str, str, bool]]()
    first_s, last_s = min(minutes) * MINUTE_S, max(minutes) * MINUTE_S
    touched = c.tenant == tenant, c.from_s.between(first_s, last_s)
    rows = connection.execute(select(c.from_s, c.seconds, c.scopes).where(*touched))
    for from_s, seconds, scopes in rows:
        known = _Minute(seconds, scopes)
        changes.subtract((from_s, *event) for event in known.events())
        minutes.setdefault(from_s // MINUTE_S, _Minute()).merge(known)
    for number, minute in minutes.items():
        changes.update((number * MINUTE_S, *event) for event in minute.events())
    connection.execute(delete(open_minutes).where(*touched))
    connection.execute(delete(open_minutes).where(touched[0], c.from_s < first_s - _OPEN_S))
    stored = [(tenant, number * MINUTE_S, *own.stored()) for number, own in minutes.items()]
    insert_rows(connection, open_minutes, stored)
    sums: list[tuple[Any, ...]] = [
        (p, at_s // p * p, tenant, model, version, *((0, change) if is_bad else (change, 0)))
        for (at_s, model, version, is_bad), change in changes.items()
        for p in PERIODS_S
        if change
    ]
    add_rows(connection, verdicts, sums)
