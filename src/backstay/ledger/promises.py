"""The objectives and tenants that `serve` last ran with, kept in the ledger for reports."""

from typing import NamedTuple

from sqlalchemy import Connection

from backstay.config.schema import Config
from backstay.config.slo import DEFAULT, Objective
from backstay.ledger import settings
from backstay.ledger.objectives import objectives_of


class Promises(NamedTuple):
    objectives: list[Objective]
    tenants: list[str]


def promises_of(config: Config) -> Promises:
    return Promises(objectives_of(config), list(config.tenants))


def store(connection: Connection, promises: Promises) -> None:
    settings.store(connection, "slos", list[Objective], promises.objectives)
    settings.store(connection, "slo_tenants", list[str], promises.tenants)


def load(connection: Connection) -> Promises:
    return Promises(
        settings.load(connection, "slos", list[Objective]) or [DEFAULT],
        settings.load(connection, "slo_tenants", list[str]) or [],
    )
