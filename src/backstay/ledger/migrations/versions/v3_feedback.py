"""Callers' reports, and the regression cases written from them."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    texts = ("tenant", "user", "model", "version", "category", "state")
    op.create_table(
        "reports",
        Column("request_id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in texts),
        *(Column(name, Double, nullable=False) for name in ("ended_s", "reported_s")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "cases",
        Column("name", Text, primary_key=True),
        Column("json", Text, nullable=False),
        sqlite_with_rowid=False,
    )
