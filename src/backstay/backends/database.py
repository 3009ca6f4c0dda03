"""A SQLite database, through SQLAlchemy Core. Its calls block."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Dialect, Table, create_engine, event
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import SQLAlchemyError

from backstay.records.problem import Problem

LOCK_WAIT_S = 10
_MOST_LOG_BYTES = 64 * 2**20


class Unusable(Problem):
    """The database is at fault, and not the request."""


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: os.stat_result | None = None
        self._engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": LOCK_WAIT_S, "isolation_level": None},
            pool_timeout=LOCK_WAIT_S,
        )
        event.listen(self._engine, "connect", _prepare)

    def reading(self) -> contextlib.AbstractContextManager[Connection]:
        """One snapshot, which holds up no writer."""
        return self._transaction("BEGIN")

    def writing(self) -> contextlib.AbstractContextManager[Connection]:
        """All or nothing, and one writer at a time, even across processes."""
        return self._transaction("BEGIN IMMEDIATE")

    def create(self) -> None:
        """For its owner's eyes only. Its log files take the same mode."""
        with self._explained():
            os.close(os.open(self.path, os.O_RDONLY | os.O_CREAT, 0o600))
            self._file = self.path.stat()

    @property
    def is_moved(self) -> bool:
        """Whether the file of `create` has gone from its path, or another has taken its place."""
        try:
            return self._file is not None and not os.path.samestat(self._file, self.path.stat())
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with self._explained(), self._engine.begin() as connection:
            connection.exec_driver_sql(begin)
            yield connection

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, sqlite3.Error, OSError) as error:
            # SQLAlchemy's own message quotes the statement's values.
            cause = getattr(error, "orig", None) or getattr(error, "strerror", None)
            cause = cause or (error if isinstance(error, sqlite3.Error) else type(error).__name__)
            mend = "check that its disk has room and can be written"
            if "malformed" in str(cause) or "not a database" in str(cause):
                mend = "restore it, or move it away to start again from the journal"
            raise Unusable(f"cannot use the ledger {self.path}: {cause}; {mend}") from None


def used_bytes(connection: Connection) -> int:
    """Less the pages that deletions have freed."""
    pages, free, size = (
        connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def insert_rows(connection: Connection, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """Each row has every column, in order. One whose key is there already is left out."""
    _execute(connection, table, rows, adds=False)


def add_rows(connection: Connection, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """As `insert_rows`, but a row whose key is there adds its other columns to that row."""
    _execute(connection, table, rows, adds=True)


def _execute(
    connection: Connection, table: Table, rows: Sequence[tuple[Any, ...]], *, adds: bool
) -> None:
    # Tuples go straight to the driver: SQLAlchemy's own path costs several times more for a row.
    if rows:
        connection.exec_driver_sql(_statement(table, connection.dialect, adds), list(rows))


@cache
def _statement(table: Table, dialect: Dialect, adds: bool) -> str:
    statement = insert(table)
    if not adds:
        return str(statement.on_conflict_do_nothing().compile(dialect=dialect))
    sums = {c.name: c + statement.excluded[c.name] for c in table.columns if not c.primary_key}
    keys = list(table.primary_key)
    return str(statement.on_conflict_do_update(keys, set_=sums).compile(dialect=dialect))


def _prepare(connection: sqlite3.Connection, _: object) -> None:
    # A power cut may undo the last commits, which the journal then supplies again.
    for pragma in (
        "journal_mode=WAL",
        "synchronous=NORMAL",
        f"journal_size_limit={_MOST_LOG_BYTES}",
    ):
        connection.execute(f"PRAGMA {pragma}")
