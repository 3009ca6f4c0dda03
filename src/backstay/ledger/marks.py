"""The ledger's few single numbers."""

from sqlalchemy import Connection, delete, select

from backstay.backends.database import insert_rows
from backstay.ledger.tables import marks

SEGMENT, OFFSET = "journal_segment", "journal_offset"
BEGAN = "began_s"  # the ledger's first moment, once retention has removed its first span
# In Unix time. Before each, retention has removed those rows.
REQUESTS_FROM, MINUTES_FROM, TOTALS_FROM = "requests_from_s", "minutes_from_s", "totals_from_s"


def read(connection: Connection, name: str) -> int:
    return connection.scalar(select(marks.c.value).where(marks.c.name == name)) or 0


def write(connection: Connection, values: dict[str, int]) -> None:
    connection.execute(delete(marks).where(marks.c.name.in_(values)))
    insert_rows(connection, marks, list(values.items()))
