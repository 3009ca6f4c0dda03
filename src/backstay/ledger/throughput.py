"""Totals that are derived from records."""

from sqlalchemy import Connection

from backstay.ledger.totals import Scope
from backstay.records.request import RequestRecord


def add(connection: Connection, records: list[RequestRecord]) -> None:
    pass


def prune(connection: Connection, before_s: int) -> None:
    pass


def count(connection: Connection, scope: Scope, from_s: float, until_s: float) -> tuple[int, int]:
    """Good and bad events."""
    return 0, 0
