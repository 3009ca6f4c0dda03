"""Removes what is older than the config keeps, a little at a time."""

import math
from typing import get_args

from sqlalchemy import Connection, delete, select

from backstay.backends.database import Database, used_bytes
from backstay.config.schema import Retention
from backstay.ledger import cost_totals, coverage, marks, throughput, timeline
from backstay.ledger.tables import DAY_S, MINUTE_S, PERIODS_S, latencies, requests, spans, totals
from backstay.ledger.totals import Measure

_MOST_ROWS = 20_000  # in one transaction, so that no other writer waits long
_MINUTES_KEPT_S = 35 * DAY_S


def prune(database: Database, config: Retention, now: float) -> bool:
    """Whether it has finished."""
    with database.writing() as connection:
        is_done = _prune_requests(connection, config, now)
        _prune_totals(connection, config, now)
        timeline.prune(connection, now - config.keep_totals)
    return is_done


def _prune_requests(connection: Connection, config: Retention, now: float) -> bool:
    ended_s = requests.c.ended_s
    until_s = now - min(config.keep_requests, config.keep_totals)
    if used_bytes(connection) > config.max_size:
        until_s = now - MINUTE_S
    step_s = connection.scalar(select(ended_s).order_by(ended_s).offset(_MOST_ROWS).limit(1))
    is_done = step_s is None or step_s >= until_s
    until_s = math.floor(min(until_s, step_s or until_s)) + 1
    if connection.execute(delete(requests).where(ended_s < until_s)).rowcount:
        _advance(connection, marks.REQUESTS_FROM, until_s)
    return is_done


def _prune_totals(connection: Connection, config: Retention, now: float) -> None:
    kept_s = int((now - config.keep_totals) // DAY_S) * DAY_S
    # Minutes outlast the requests, since a window's edge needs all of one or the other.
    minutes_s = int((now - max(_MINUTES_KEPT_S, config.keep_requests)) // DAY_S - 1) * DAY_S
    minutes_s = max(minutes_s, kept_s)
    known = coverage.known(connection)
    if known is None or (
        marks.read(connection, marks.TOTALS_FROM) >= kept_s
        and marks.read(connection, marks.MINUTES_FROM) >= minutes_s
    ):
        return
    for period_s in PERIODS_S:
        until_s = minutes_s if period_s == MINUTE_S else kept_s
        for table in (totals, latencies):
            old = delete(table).where(table.c.period_s == period_s, table.c.from_s < until_s)
            if table is latencies:  # whose key begins with its measure
                old = old.where(table.c.measure.in_(get_args(Measure)))
            connection.execute(old)
    cost_totals.prune(connection, kept_s)
    throughput.prune(connection, kept_s)
    if (
        connection.execute(delete(spans).where(spans.c.until_s < kept_s)).rowcount
        or known[0] < kept_s
    ):
        marks.write(connection, {marks.BEGAN: int(known[0])})
    _advance(connection, marks.TOTALS_FROM, kept_s)
    _advance(connection, marks.MINUTES_FROM, minutes_s)


def _advance(connection: Connection, mark: str, to_s: int) -> None:
    marks.write(connection, {mark: max(to_s, marks.read(connection, mark))})
