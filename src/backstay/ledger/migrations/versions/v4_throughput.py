"""The minutes of tenants with promised throughput, and their verdicts."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, LargeBinary, Text

revision = "4"
down_revision = "3"


def _key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def upgrade() -> None:
    op.create_table(
        "throughput_minutes",
        _key("tenant", Text),
        _key("from_s", BigInteger),
        Column("seconds", LargeBinary, nullable=False),
        Column("scopes", Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "throughput_totals",
        *(_key(name, BigInteger) for name in ("period_s", "from_s")),
        *(_key(name, Text) for name in ("tenant", "model", "version")),
        *(Column(name, BigInteger, nullable=False) for name in ("good", "bad")),
        sqlite_with_rowid=False,
    )
