"""The results of the latest drills."""

import msgspec
from sqlalchemy import Connection, Double, Text, delete, select

from backstay.backends.database import insert_rows
from backstay.ledger.tables import key, table, value
from backstay.records.drill import DrillResult

KEPT_PER_NAME = 100  # so a drill that runs often never pushes out one that is rare

drills = table("drills", key("time_s", Double), key("name"), value("json", Text))


def store(connection: Connection, result: DrillResult) -> None:
    """A drill that did not apply has shown nothing, and is left out."""
    if result.passed is None:
        return
    encoded = msgspec.json.encode(result).decode()
    insert_rows(connection, drills, [(result.time_s, result.name, encoded)])
    is_alike = drills.c.name == result.name
    newest = select(drills.c.time_s).where(is_alike).order_by(drills.c.time_s.desc())
    if (until_s := connection.scalar(newest.offset(KEPT_PER_NAME).limit(1))) is not None:
        connection.execute(delete(drills).where(is_alike, drills.c.time_s <= until_s))


def recent(connection: Connection, limit: int) -> list[DrillResult]:
    """Newest first."""
    rows = connection.scalars(select(drills.c.json).order_by(drills.c.time_s.desc()).limit(limit))
    return [msgspec.json.decode(row, type=DrillResult) for row in rows]
