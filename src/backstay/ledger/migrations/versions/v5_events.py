"""The timeline's events, and its bursts of failovers."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.create_table(
        "events",
        Column("time_s", Double, primary_key=True, autoincrement=False),
        Column("id", Text, primary_key=True, autoincrement=False),
        *(Column(name, Text, nullable=False) for name in ("kind", "subject", "text", "level")),
        Column("request_id", Text, nullable=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "failovers",
        Column("time_s", Double, primary_key=True, autoincrement=False),
        Column("model", Text, primary_key=True, autoincrement=False),
        Column("until_s", Double, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in ("requests", "resumed", "failed")),
        *(Column(name, Text, nullable=False) for name in ("replicas", "verdicts", "request_id")),
        sqlite_with_rowid=False,
    )
