"""Sorts a window's events into good, bad and apart, by one objective's rules."""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction

from msgspec import Struct, field
from sqlalchemy import Connection

from backstay.config.schema import Config
from backstay.config.slo import DEFAULT, Objective
from backstay.ledger import throughput, totals
from backstay.records.request import OVER_QUOTA


class Events(Struct):
    good: int = 0
    bad: int = 0
    excluded: Counter[str] = field(default_factory=Counter)

    @property
    def eligible(self) -> int:
        return self.good + self.bad

    def burn(self, objective: Objective) -> Fraction | None:
        """The share that was bad, over the share that may be. None with no events."""
        return Fraction(self.bad, self.eligible) / allowed(objective) if self.eligible else None


def objectives_of(config: Config) -> list[Objective]:
    return config.slos or [DEFAULT]


def allowed(objective: Objective) -> Fraction:
    """The share of events that may be bad, from the target as it was written."""
    return 1 - Fraction(str(objective.target))


def count(connection: Connection, objective: Objective, from_s: float, until_s: float) -> Events:
    scope = totals.Scope(objective.tenant, objective.model, objective.version)
    if objective.kind == "completion":
        found = totals.read(connection, scope, from_s, until_s)
        return sort(objective, ((t.outcome, t.reason, t.is_retry, t.requests) for t in found))
    if objective.kind == "throughput":
        return Events(*throughput.count(connection, scope, from_s, until_s))
    waits = totals.read_latencies(connection, objective.kind, scope, from_s, until_s)
    most_ms = totals.at_most_ms(objective.threshold or 0)
    good = sum(streams for ms, streams in waits.items() if ms <= most_ms)
    events = Events(good, waits.total() - good)
    if objective.kind == "first_token":  # or a hung fleet would score 100%
        waits = totals.read_latencies(connection, "no_token", scope, from_s, until_s)
        events.bad += sum(streams for ms, streams in waits.items() if ms > most_ms)
    return events


def sort(objective: Objective, endings: Iterable[tuple[str, str, bool, int]]) -> Events:
    """Each ending is an outcome, its reason, whether a client retried, and how many there were."""
    events = Events()
    for outcome, reason, is_retry, requests in endings:
        if outcome == "cancelled" and objective.cancelled == "bad":
            outcome = "bad"
        if outcome == "bad" and reason in OVER_QUOTA and objective.over_quota == "apart":
            outcome = "over_quota"
        if outcome in ("good", "bad") and is_retry and objective.client_retries == "apart":
            outcome = "client_retry"
        if outcome == "good":
            events.good += requests
        elif outcome == "bad":
            events.bad += requests
        else:
            events.excluded[outcome] += requests
    return events
