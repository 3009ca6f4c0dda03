"""Requests, their totals, and what time they cover."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Text

revision = "1"
down_revision = None


def _columns(kind: Any, names: str, **options: Any) -> list[Column[Any]]:
    options.setdefault("nullable", False)
    return [Column(name, kind, autoincrement=False, **options) for name in names.split()]


def _keys(kind: Any, names: str) -> list[Column[Any]]:
    return _columns(kind, names, primary_key=True)


def upgrade() -> None:
    op.create_table(
        "requests",
        *_keys(Text, "id"),
        *_columns(Double, "ended_s", index=True),
        *_columns(Text, "tenant model version outcome reason api lane user session fallback"),
        *_columns(BigInteger, "client_retry status resumes input_tokens output_tokens"),
        *_columns(BigInteger, "cached_tokens reasoning_tokens", nullable=True),
        *_columns(Boolean, "stream is_counted hedged unprotected provisioned"),
        *_columns(Double, "queue_s duration_s"),
        *_columns(Double, "first_token_s token_gap_s", nullable=True),
        *_columns(Text, "attempts observed traceparent"),
    )
    op.create_table(
        "totals",
        *_keys(BigInteger, "period_s from_s"),
        *_keys(Text, "tenant model version outcome reason"),
        *_keys(Boolean, "is_retry"),
        *_columns(BigInteger, "requests input_tokens cached_tokens output_tokens reasoning_tokens"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "latencies",
        *_keys(Text, "measure"),
        *_keys(BigInteger, "period_s from_s"),
        *_keys(Text, "tenant model version"),
        *_keys(BigInteger, "at_most_ms"),
        *_columns(BigInteger, "requests"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "spans",
        *_keys(Text, "run"),
        *_keys(BigInteger, "first_batch"),
        *_columns(BigInteger, "next_batch first_record next_record"),
        *_columns(Double, "from_s until_s"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "marks", *_keys(Text, "name"), *_columns(BigInteger, "value"), sqlite_with_rowid=False
    )
    op.create_table(
        "settings", *_keys(Text, "name"), *_columns(Text, "json"), sqlite_with_rowid=False
    )
