"""The tables that cost keeps, and sums over them. A change here needs a migration."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, LargeBinary, Table, Text, func, select

from backstay.backends.database import add_rows
from backstay.ledger import periods
from backstay.ledger.tables import DAY_S, MINUTE_S, QUARTER_S, key, table, value

# Hours make a day in another time zone cheap to add up.
PERIODS_S = (MINUTE_S, QUARTER_S, 3600, DAY_S)

USAGE = (
    "requests",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "estimated_requests",
    "cache_unknown_requests",
    "session_requests",
    "repeated_tokens",  # input that its session had sent before
    "missed_tokens",  # the part of that which was not cached
)
WORK = ("attempts", "ms", "input_tokens", "cached_tokens", "output_tokens")

# Beside the parts that attempts have, `work` holds these.
BUSY = "busy"  # the time in which at least one attempt ran
LONE_CANARIES = "lone_canaries"  # those that ran while no attempt did

usage = table(
    "cost_usage",
    key("period_s", BigInteger),
    key("from_s", BigInteger),
    *map(key, ("tenant", "model")),
    *map(value, USAGE),
)

work = table(
    "cost_work",
    key("period_s", BigInteger),
    key("from_s", BigInteger),
    *map(key, ("replica", "model", "part")),
    *map(value, WORK),
)

busy = table("cost_busy", key("from_s", BigInteger), key("replica"), value("edges", LargeBinary))

# By the quarter of an hour, within the day in UTC.
sessions = table(
    "cost_sessions",
    key("day_s", BigInteger),
    *map(key, ("session", "tenant", "model")),
    key("from_s", BigInteger),
    *map(value, USAGE),
)

heavy_sessions = table(
    "cost_heavy_sessions",
    key("day_s", BigInteger),
    *map(key, ("session", "model")),
    value("weight"),
)

fleet = table(
    "cost_fleet",
    key("replica"),
    key("from_ms", BigInteger),
    value("until_ms", nullable=True),
    value("terms", Text),  # `Terms`, as JSON
)


def add_by_minute(
    connection: Connection, to: Table, sums: Mapping[tuple[Any, ...], Sequence[int]]
) -> None:
    """Each key begins with its minute, in Unix time."""
    rows = [(p, at // p * p, *keys, *own) for (at, *keys), own in sums.items() for p in PERIODS_S]
    add_rows(connection, to, rows)


def sums_in(
    connection: Connection, of: Table, from_s: int, until_s: int, *where: ColumnElement[bool]
) -> Iterator[tuple[Any, ...]]:
    """Rows less their times, between whole minutes. The same keys may come more than once."""
    keys = list(of.primary_key)[2:]
    sums = [func.sum(column).cast(BigInteger) for column in of.columns if not column.primary_key]
    query = select(*keys, *sums).where(*where).group_by(*keys)
    for period_s, first_s, last_s in periods.pieces(from_s, until_s, PERIODS_S):
        within = of.c.period_s == period_s, of.c.from_s >= first_s, of.c.from_s < last_s
        yield from map(tuple, connection.execute(query.where(*within)))
