"""Totals that are derived from records."""

from sqlalchemy import Connection

from backstay.records.request import RequestRecord


def add(connection: Connection, records: list[RequestRecord]) -> None:
    pass


def prune(connection: Connection, before_s: int) -> None:
    pass
