"""The objectives and tenants that `serve` last ran with, kept in the ledger for reports."""

from typing import NamedTuple

from sqlalchemy import Connection

from backstay.config.schema import Config
from backstay.config.slo import DEFAULT, Objective
from backstay.ledger import settings
from backstay.ledger.objectives import objectives_of


class SloSettings(NamedTuple):
    objectives: list[Objective]
    tenants: list[str]


def of_config(config: Config) -> SloSettings:
    return SloSettings(objectives_of(config), list(config.tenants))


def store(connection: Connection, own: SloSettings) -> None:
    settings.store(connection, "slos", list[Objective], own.objectives)
    settings.store(connection, "slo_tenants", list[str], own.tenants)


def load(connection: Connection) -> SloSettings:
    return SloSettings(
        settings.load(connection, "slos", list[Objective]) or [DEFAULT],
        settings.load(connection, "slo_tenants", list[str]) or [],
    )
