"""The parts of the config that `serve` last ran with, so that a report needs no config file.

Nothing secret is stored here.
"""

from typing import TypeVar

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import Connection, delete, select

from backstay.backends.database import insert_rows
from backstay.ledger.tables import settings
from backstay.records.problem import Problem

_Value = TypeVar("_Value")


def store(connection: Connection, name: str, kind: type[_Value], value: _Value) -> None:
    text = TypeAdapter(kind).dump_json(value, exclude_unset=True).decode()
    connection.execute(delete(settings).where(settings.c.name == name))
    insert_rows(connection, settings, [(name, text)])


def load(connection: Connection, name: str, kind: type[_Value]) -> _Value | None:
    text = connection.scalar(select(settings.c.json).where(settings.c.name == name))
    try:
        return None if text is None else TypeAdapter(kind).validate_json(text)
    except ValidationError:
        raise Problem(f"the ledger's copy of {name} cannot be read; give --config") from None
