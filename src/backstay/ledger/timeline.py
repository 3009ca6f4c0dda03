"""One timeline of all that has happened, and its retention."""

from operator import attrgetter

from sqlalchemy import Connection, delete, select

from backstay.config.values import parse_duration
from backstay.ledger import events, failovers
from backstay.records.event import Event
from backstay.records.problem import Problem

MOST_SHOWN = 1000
MOST_KEPT = 100_000  # of events, and of bursts of failovers


def timeline(connection: Connection, window: str, limit: int, now: float) -> list[Event]:
    """The newest first. Raises Problem."""
    try:
        from_s = now - parse_duration(window)
    except ValueError as error:
        raise Problem(f"window: {error}") from None
    if not 0 < limit <= MOST_SHOWN:
        raise Problem(f"limit: write a number from 1 to {MOST_SHOWN}")
    found = events.recent(connection, from_s, limit) + failovers.recent(connection, from_s, limit)
    return sorted(found, key=attrgetter("time_s"), reverse=True)[:limit]


def prune(connection: Connection, kept_s: float) -> None:
    for table in (events.events, failovers.failovers):
        time_s = table.c.time_s
        surplus_s = connection.scalar(
            select(time_s).order_by(time_s.desc()).offset(MOST_KEPT).limit(1)
        )
        connection.execute(delete(table).where(time_s <= max(kept_s, surplus_s or kept_s)))
