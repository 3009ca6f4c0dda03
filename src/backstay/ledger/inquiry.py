"""Answers a command's question from a state folder or a file, whether or not `serve` runs."""

import math
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace
from sqlalchemy import Connection

from backstay.config.schema import Config
from backstay.ledger import slo_settings, totals
from backstay.ledger.outcome_files import report_file
from backstay.ledger.questions import Question
from backstay.ledger.reports import Reporter, SloReport
from backstay.ledger.statements import statement
from backstay.ledger.store import ledger_in
from backstay.records.problem import Problem


def of_ledger(
    question: Question,
    state: Path | None,
    config_file: Path | None,
    clock: Callable[[], float],
    *,
    by_tenant: bool = False,
) -> list[SloReport]:
    config = _load(config_file)
    state = _folder(state, config)
    if by_tenant and not question.has_window:
        question = replace(question, month="this")
    with ledger_in(state) as database, database.reading() as connection:
        own = slo_settings.of_config(config) if config else slo_settings.load(connection)
        chosen, reporter = question.objectives(own.objectives), Reporter(connection, state, clock())
        _check_names(connection, question, own)
        if by_tenant:
            return statement(reporter, question, own.objectives, own.tenants)
        return [reporter.report(o, question.window_of(o, reporter.now)) for o in chosen]


def of_file(
    question: Question, file: Path, state: Path | None, config_file: Path | None, now: float
) -> SloReport:
    config, configured = _load(config_file), []
    if config:
        configured = slo_settings.of_config(config).objectives
    elif question.name is not None:
        with ledger_in(_folder(state, config)) as database, database.reading() as connection:
            configured = slo_settings.load(connection).objectives
    if question.name is None and question.target is None and configured:
        raise Problem("a file is judged by one objective; give --name or --target")
    (objective,) = question.objectives(configured)
    window = question.window_of(objective, now) if question.has_window else None
    return report_file(file, objective, window, now)


def _check_names(connection: Connection, question: Question, own: slo_settings.SloSettings) -> None:
    """A misspelt name would have no events, and so would pass every gate."""
    for key in totals.Scope._fields:
        name = getattr(question, key)
        known = {None, *(getattr(objective, key) for objective in own.objectives)}
        if name in known or (key == "tenant" and name in own.tenants):
            continue
        if not totals.read(connection, totals.Scope(**{key: name}), 0, math.inf):
            raise Problem(f"--{key}: the ledger has no request of {name}; check the name")


def _load(config_file: Path | None) -> Config | None:
    if config_file is None:
        return None
    from backstay.config.load import load_config  # slow to load, and rarely needed

    return load_config(config_file)


def _folder(state: Path | None, config: Config | None) -> Path:
    return state or (config.state if config else Path("backstay-state"))
