"""The secret-free part of the config that alerts follow, and the ledger's copy of it."""

from pathlib import Path

from sqlalchemy import Connection

from backstay.config.alerts import Alerts
from backstay.config.burn_rules import cautions
from backstay.config.schema import Config
from backstay.config.section import Section
from backstay.config.slo import DEFAULT, Objective
from backstay.ledger import settings
from backstay.ledger.objectives import objectives_of
from backstay.ledger.store import ledger_in

_NAME = "alerts"


class Watched(Section):
    objectives: list[Objective] = [DEFAULT]
    alerts: Alerts = Alerts()  # with no receivers

    @property
    def cautions(self) -> list[str]:
        return [caution for objective in self.objectives for caution in cautions(objective)]


def of(config: Config) -> Watched:
    alerts = config.alerts.model_copy(update={"receivers": {}})
    return Watched(objectives=objectives_of(config), alerts=alerts)


def store(connection: Connection, watched: Watched) -> None:
    settings.store(connection, _NAME, Watched, watched)


def load(folder: Path) -> Watched:
    """As `serve` last ran in this state folder."""
    with ledger_in(folder) as database, database.reading() as connection:
        return settings.load(connection, _NAME, Watched) or Watched()
