"""Adds records to the totals that cost is worked out from, and removes old ones."""

from collections import defaultdict
from typing import Any

from sqlalchemy import Connection, delete

from backstay.ledger import marks
from backstay.ledger.cost import sessions, tables, work
from backstay.ledger.cost.tables import PERIODS_S, USAGE
from backstay.ledger.tables import DAY_S, MINUTE_S, QUARTER_S
from backstay.records.request import FIXED_MESSAGE, RequestRecord
from backstay.records.verdict import Verdict


def is_charged(record: RequestRecord) -> bool:
    """A model answered it, or was answering when its caller chose to leave."""
    if not record.attempts or record.fallback == FIXED_MESSAGE:
        return False
    if record.outcome == "cancelled":
        return record.attempts[-1].verdict in (Verdict.CANCELLED, Verdict.OK)
    return record.outcome == "good" or record.reason == "fallback"


def add(connection: Connection, records: list[RequestRecord]) -> None:
    work.add(connection, records)
    charged = list(filter(is_charged, records))
    longest = _longest_prompts(connection, charged)
    sums: defaultdict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0] * len(USAGE))
    by_session: dict[tuple[Any, ...], list[int]] = {}
    for r in charged:
        at_s, model, tokens = int(r.time_s + r.duration_s), r.fallback or r.model, r.input_tokens
        cached = min(r.cached_tokens, tokens) if r.cached_tokens else 0
        own = sums[at_s - at_s % MINUTE_S, r.tenant, model]
        own[0] += 1
        own[1] += tokens
        own[2] += cached
        own[3] += r.output_tokens
        own[4] += not r.is_counted
        own[5] += r.cached_tokens is None
        if r.session:
            key = at_s - at_s % DAY_S, r.session, r.tenant, model
            repeated = min(tokens, before := longest.get(key, 0))
            longest[key] = before + tokens - repeated
            missed = max(0, repeated - cached)
            own[6] += 1
            own[7] += repeated
            own[8] += missed
            doubts = int(not r.is_counted), int(r.cached_tokens is None)
            one = [1, tokens, cached, r.output_tokens, *doubts, 1, repeated, missed]
            if (row := by_session.setdefault((*key, at_s - at_s % QUARTER_S), one)) is not one:
                row[:] = map(int.__add__, row, one)
    tables.add_by_minute(connection, tables.usage, sums)
    if by_session:
        sessions.add(connection, by_session)


def _longest_prompts(
    connection: Connection, records: list[RequestRecord]
) -> dict[tuple[int, str, str, str], int]:
    names: defaultdict[int, set[str]] = defaultdict(set)
    for r in records:
        if r.session:
            names[int(r.time_s + r.duration_s) // DAY_S * DAY_S].add(r.session)
    longest: dict[tuple[int, str, str, str], int] = {}
    for day_s, own in names.items():
        longest |= sessions.longest_prompts(connection, day_s, own)
    return longest


def prune(connection: Connection, before_s: int) -> None:
    minutes_s = max(before_s, marks.read(connection, marks.MINUTES_FROM))
    for table in (tables.usage, tables.work):
        for period_s in PERIODS_S:
            old = table.c.from_s < (minutes_s if period_s == MINUTE_S else before_s)
            connection.execute(delete(table).where(table.c.period_s == period_s, old))
    connection.execute(delete(tables.busy).where(tables.busy.c.from_s < before_s))
    connection.execute(delete(tables.fleet).where(tables.fleet.c.until_ms < before_s * 1000))
    sessions.prune(connection, before_s)
