"""The events that the gateway and the alerts have told."""

from collections.abc import Iterable
from hashlib import sha256

import msgspec
from sqlalchemy import Connection, Double, Text, select

from backstay.backends.database import insert_rows
from backstay.ledger.tables import key, table, value
from backstay.records.event import Event

events = table(
    "events",
    key("time_s", Double),
    key("id"),
    *(value(name, Text) for name in ("kind", "subject", "text", "level")),
    value("request_id", Text, nullable=True),
)


def add(connection: Connection, told: Iterable[Event]) -> None:
    """One that is there already is left out, as when a new gateway tells of a standing drain."""
    add_named(connection, {sha256(msgspec.json.encode(e)).hexdigest()[:16]: e for e in told})


def add_named(connection: Connection, by_id: dict[str, Event]) -> None:
    """For events whose words may differ from one telling to the next."""
    rows = [
        (e.time_s, id, e.kind, e.subject, e.text, e.level, e.request_id) for id, e in by_id.items()
    ]
    insert_rows(connection, events, rows)


def recent(connection: Connection, from_s: float, limit: int) -> list[Event]:
    query = select(*(events.c[name] for name in Event.__struct_fields__))
    query = query.where(events.c.time_s >= from_s).order_by(events.c.time_s.desc())
    return [Event(*row) for row in connection.execute(query.limit(limit))]
