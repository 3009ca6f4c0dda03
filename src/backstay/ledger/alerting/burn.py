"""Judges an objective's burn-rate rules against the ledger."""

import functools
import math

from sqlalchemy import Connection

from backstay.config.alerts import Alerts
from backstay.config.burn_rules import burn_rules, span
from backstay.config.slo import Objective
from backstay.ledger.alerting import conditions
from backstay.ledger.objectives import Events, count
from backstay.ledger.tables import MINUTE_S
from backstay.records.alert import Condition


def evaluate(
    connection: Connection, config: Alerts, objective: Objective, now: float
) -> list[Condition]:
    """At most one page and one ticket, however many rules hold."""

    @functools.cache
    def events(window_s: int) -> Events:
        # A whole minute and an open end need totals only, and no request's own row.
        return count(connection, objective, (now - window_s) // MINUTE_S * MINUTE_S, math.inf)

    rules = burn_rules(objective)
    if not events(max(rule.short_s for rule in rules)).bad:
        return []
    found: dict[str, Condition] = {}
    for rule in rules:
        if rule.severity in found:
            continue
        windows = map(events, (rule.short_s, rule.long_s))
        if not all(rule.is_exceeded(window.good, window.bad) for window in windows):
            continue
        if (long := events(rule.long_s)).eligible >= config.min_events:
            figures = (
                f": {long.bad:,} of {long.eligible:,} events in {span(rule.long_s)} were bad, "
                f"a burn of {float(long.burn(objective) or 0):,.2f} against a limit of "
                f"{float(rule.burn):.4g}"
            )
            found[rule.severity] = conditions.burning(config, objective, rule.severity, figures)
    return list(found.values())
