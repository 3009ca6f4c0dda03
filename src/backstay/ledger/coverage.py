"""What time the ledger can vouch for, and where its gaps are."""

import time
from typing import Literal

import msgspec
from sqlalchemy import Connection, delete, func, select

from backstay.backends.database import insert_rows
from backstay.ledger import marks
from backstay.ledger.tables import spans
from backstay.records.request import Batch

# A live gateway writes every second, and the ledger reads as often.
FRESH_S = 5.0
_MOST_SPANS = 100_000


class Gap(msgspec.Struct):
    from_s: float
    until_s: float
    # `down` is any time of which nothing is known. `expired` has passed `ledger.keep_totals`.
    cause: Literal["down", "lost", "expired"]
    records_lost: int | None = None  # None if unknown


class _Span(msgspec.Struct):
    run: str
    first_batch: int
    next_batch: int
    first_record: int
    next_record: int
    from_s: float
    until_s: float


def claim(connection: Connection, batches: list[Batch]) -> list[Batch]:
    """Note these as had, and return those that are new."""
    fresh = []
    by_run: dict[str, list[Batch]] = {}
    for batch in batches:
        by_run.setdefault(batch.run, []).append(batch)
    for run, own in by_run.items():
        rows = connection.execute(select(spans).where(spans.c.run == run))
        known, changed = [_Span(*row) for row in rows], {}
        for batch in own:
            if any(span.first_batch <= batch.number < span.next_batch for span in known):
                continue
            fresh.append(batch)
            span = next((span for span in known if span.next_batch == batch.number), None)
            if span is None or span.until_s < batch.from_s:  # the gateway was frozen in between
                span = _Span(run, batch.number, 0, batch.first_record, 0, batch.from_s, 0)
                known.append(span)
            span.next_batch, span.until_s = batch.number + 1, batch.until_s
            span.next_record = batch.first_record + len(batch.records)
            changed[span.first_batch] = span
        connection.execute(
            delete(spans).where(spans.c.run == run, spans.c.first_batch.in_(changed))
        )
        insert_rows(connection, spans, [msgspec.structs.astuple(span) for span in changed.values()])
    return fresh


def known(connection: Connection) -> tuple[float, float] | None:
    """When the first gateway began, and until when the last has been heard."""
    first_s, last_s = connection.execute(
        select(func.min(spans.c.from_s), func.max(spans.c.until_s))
    ).one()
    if first_s is None:
        return None
    return min(first_s, marks.read(connection, marks.BEGAN) or first_s), last_s


def gaps(
    connection: Connection, from_s: float, until_s: float, now: float | None = None
) -> list[Gap]:
    """Those that meet the window, oldest first. Time before the first gateway began is no gap."""
    now = time.time() if now is None else now
    found, last = [], None
    rows = connection.execute(select(spans).order_by(spans.c.from_s.desc()).limit(_MOST_SPANS))
    ordered = sorted((_Span(*row) for row in rows), key=lambda s: (s.from_s, s.first_batch))
    kept_from_s, began_s = (marks.read(connection, m) for m in (marks.TOTALS_FROM, marks.BEGAN))
    if began_s and began_s < kept_from_s:
        found.append(Gap(began_s, kept_from_s, "expired"))
    for span in ordered:
        if last is not None and last.run == span.run:
            if span.first_batch > last.next_batch:
                lost = span.first_record - last.next_record
                found.append(Gap(last.until_s, span.from_s, "lost", lost))
            elif last.until_s < span.from_s:
                found.append(Gap(last.until_s, span.from_s, "down"))
        else:
            since_s = last.until_s if last else span.from_s
            if span.first_batch:  # the run's own beginning is missing
                found.append(Gap(min(since_s, span.from_s), span.from_s, "lost", span.first_record))
            elif since_s < span.from_s:
                found.append(Gap(since_s, span.from_s, "down"))
        if last is None or span.until_s >= last.until_s:
            last = span
    if last is not None and now - last.until_s > FRESH_S:
        found.append(Gap(last.until_s, now, "down"))
    # Lost heartbeats with no record among them hide nothing.
    return [g for g in found if g.records_lost != 0 and g.from_s < until_s and g.until_s >= from_s]
