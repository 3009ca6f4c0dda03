"""The ledger's core tables. A change here needs a migration."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, MetaData, Table, Text

metadata = MetaData()

# Totals are kept by the minute, the quarter of an hour (for any time zone) and the day.
MINUTE_S, QUARTER_S, DAY_S = PERIODS_S = (60, 900, 86400)


def key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def value(name: str, kind: Any = BigInteger, *, nullable: bool = False) -> Column[Any]:
    return Column(name, kind, nullable=nullable)


def table(name: str, *columns: Column[Any]) -> Table:
    return Table(name, metadata, *columns, sqlite_with_rowid=False)


# One row for each `RequestRecord`, whose fields say what the columns mean.
requests = Table(
    "requests",
    metadata,
    key("id"),
    Column("ended_s", Double, nullable=False, index=True),
    *(value(name, Text) for name in ("tenant", "model", "version", "outcome", "reason")),
    value("client_retry"),
    *(value(name, Text) for name in ("api", "lane", "user", "session", "fallback")),
    value("status"),
    *(value(name, Boolean) for name in ("stream", "is_counted", "hedged", "unprotected")),
    value("provisioned", Boolean),
    value("resumes"),
    value("queue_s", Double),
    value("duration_s", Double),
    value("first_token_s", Double, nullable=True),
    value("token_gap_s", Double, nullable=True),
    value("input_tokens"),
    value("cached_tokens", nullable=True),
    value("output_tokens"),
    value("reasoning_tokens", nullable=True),
    value("attempts", Text),  # a JSON list of `AttemptRecord`
    value("observed", Text),  # names, with commas between
    value("traceparent", Text),
    value("drill", Boolean),
)

SUMS = ("requests", "input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")

totals = table(
    "totals",
    key("period_s", BigInteger),
    key("from_s", BigInteger),
    *map(key, ("tenant", "model", "version", "outcome", "reason")),
    key("is_retry", Boolean),
    *map(value, SUMS),
)

latencies = table(
    "latencies",
    key("measure"),
    key("period_s", BigInteger),
    key("from_s", BigInteger),
    *map(key, ("tenant", "model", "version")),
    key("at_most_ms", BigInteger),
    value("requests"),
)

# Stretches of one gateway process's life of which no record is missing.
spans = table(
    "spans",
    key("run"),
    key("first_batch", BigInteger),
    value("next_batch"),
    value("first_record"),
    value("next_record"),
    value("from_s", Double),
    value("until_s", Double),
)

# How far the journal has been read, and how far back each table reaches.
marks = table("marks", key("name"), value("value"))

settings = table("settings", key("name"), value("json", Text))
