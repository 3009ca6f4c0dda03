"""Deletes rows so that no copy of them is left in a SQLite database's files."""

from sqlalchemy import ColumnElement, Connection, Table, delete, func, select

from backstay.backends.database import LOCK_WAIT_S, insert_rows

_READERS_WAIT_MS = 2000  # writers wait as long


def zero_freed_pages(connection: Connection) -> None:
    """Call it before every write to a table that `erase` is used on: any write may free a page."""
    connection.exec_driver_sql("PRAGMA secure_delete=ON")


def erase(connection: Connection, table: Table, which: ColumnElement[bool]) -> int:
    """For a small table. Once this has committed, call `empty_log`."""
    count = connection.scalar(select(func.count()).select_from(table).where(which)) or 0
    if count:
        # Balancing a tree leaves stale copies of rows in its pages' gaps, so it is built again.
        kept = [tuple(row) for row in connection.execute(select(table).where(~which))]
        zero_freed_pages(connection)
        connection.execute(delete(table))
        insert_rows(connection, table, kept)
    return count


def empty_log(connection: Connection) -> bool:
    """Whether it could: a long read keeps the old pages. This ends the connection's snapshot."""
    connection.exec_driver_sql("COMMIT")
    connection.exec_driver_sql(f"PRAGMA busy_timeout={_READERS_WAIT_MS}")
    try:
        is_busy = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout={LOCK_WAIT_S * 1000}")
    return not is_busy
