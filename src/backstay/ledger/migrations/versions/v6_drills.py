"""The results of drills."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "6"
down_revision = "4"


def upgrade() -> None:
    op.create_table(
        "drills",
        Column("time_s", Double, primary_key=True, autoincrement=False),
        Column("name", Text, primary_key=True),
        Column("json", Text, nullable=False),
        sqlite_with_rowid=False,
    )
