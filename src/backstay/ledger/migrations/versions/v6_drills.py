"""The results of drills, and the mark on their requests."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Text, false

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.create_table(
        "drills",
        Column("time_s", Double, primary_key=True, autoincrement=False),
        Column("name", Text, primary_key=True),
        Column("json", Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.add_column("requests", Column("drill", Boolean, nullable=False, server_default=false()))
