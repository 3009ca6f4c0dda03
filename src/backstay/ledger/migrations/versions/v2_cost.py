"""Charged tokens, replicas' work, sessions and the fleet's prices."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, LargeBinary, Text

revision = "2"
down_revision = "1"

_USAGE = (
    "requests input_tokens cached_tokens output_tokens estimated_requests "
    "cache_unknown_requests session_requests repeated_tokens missed_tokens"
)


def _columns(kind: Any, names: str, **options: Any) -> list[Column[Any]]:
    options.setdefault("nullable", False)
    return [Column(name, kind, autoincrement=False, **options) for name in names.split()]


def _keys(kind: Any, names: str) -> list[Column[Any]]:
    return _columns(kind, names, primary_key=True)


def upgrade() -> None:
    for name, columns in {
        "cost_usage": [
            *_keys(BigInteger, "period_s from_s"),
            *_keys(Text, "tenant model"),
            *_columns(BigInteger, _USAGE),
        ],
        "cost_work": [
            *_keys(BigInteger, "period_s from_s"),
            *_keys(Text, "replica model part"),
            *_columns(BigInteger, "attempts ms input_tokens cached_tokens output_tokens"),
        ],
        "cost_busy": [
            *_keys(BigInteger, "from_s"),
            *_keys(Text, "replica"),
            *_columns(LargeBinary, "edges"),
        ],
        "cost_sessions": [
            *_keys(BigInteger, "day_s"),
            *_keys(Text, "session tenant model"),
            *_keys(BigInteger, "from_s"),
            *_columns(BigInteger, _USAGE),
        ],
        "cost_heavy_sessions": [
            *_keys(BigInteger, "day_s"),
            *_keys(Text, "session model"),
            *_columns(BigInteger, "weight"),
        ],
        "cost_fleet": [
            *_keys(Text, "replica"),
            *_keys(BigInteger, "from_ms"),
            *_columns(BigInteger, "until_ms", nullable=True),
            *_columns(Text, "terms"),
        ],
    }.items():
        op.create_table(name, *columns, sqlite_with_rowid=False)
