"""An objective's SLI, budget and burn over a window, and how far they can be trusted.

Every figure and verdict is worked out in fractions, and becomes a float only to be shown.
"""

import math
from fractions import Fraction
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace
from sqlalchemy import Connection

from backstay.config.slo import Objective
from backstay.ledger import coverage, objectives, periods
from backstay.ledger.coverage import Gap
from backstay.ledger.objectives import Events
from backstay.ledger.tainted import Tainted, TaintedAnswers
from backstay.ledger.windows import Window, written

MOST_GAPS = 100


class ReportedWindow(Struct):
    kind: str
    time_zone: str
    since: str = field(name="from")
    until: str
    from_s: float
    until_s: float
    is_over: bool


class SloReport(Struct, kw_only=True):
    """What is undefined is null."""

    name: str
    kind: str
    tenant: str | None
    model: str | None
    version: str | None
    target: float
    threshold_s: float | None
    eligible: int
    good: int
    bad: int
    sli: float | None
    budget: float  # the bad events that the target allows
    burn: float | None
    budget_left: float  # below zero once it is overspent
    budget_left_share: float | None
    met: bool | None
    spent: bool
    excluded: dict[str, int]
    over_quota: str
    cancelled: str
    client_retries: str
    window: ReportedWindow | None = None  # None for a whole file
    budget_minutes: float | None = None  # the budget as a total outage, if traffic is even
    incomplete: bool = False
    gaps: list[Gap] = []  # the latest
    gap_count: int = 0
    gap_s: float = 0.0
    records_lost: int = 0  # as far as is known
    records_from_s: float | None = None
    tainted: Tainted | None = None  # None for a file
    rows_outside_window: int | None = None  # of a file


def report(objective: Objective, events: Events, window: Window | None, now: float) -> SloReport:
    allowed, burn = objectives.allowed(objective), events.burn(objective)
    budget = events.eligible * allowed
    made = SloReport(
        name=objective.name,
        kind=objective.kind,
        tenant=objective.tenant,
        model=objective.model,
        version=objective.version,
        target=objective.target,
        threshold_s=objective.threshold,
        eligible=events.eligible,
        good=events.good,
        bad=events.bad,
        sli=events.good / events.eligible if events.eligible else None,
        budget=float(budget),
        burn=None if burn is None else float(burn),
        budget_left=float(budget - events.bad),
        budget_left_share=None if burn is None else float(1 - burn),
        met=None if burn is None else burn <= 1,
        spent=burn is not None and burn >= 1,
        excluded=dict(sorted(events.excluded.items())),
        over_quota=objective.over_quota,
        cancelled=objective.cancelled,
        client_retries=objective.client_retries,
    )
    if window:
        from_s, zone = window.from_s, window.time_zone
        until_s = max(now, from_s) if window.until_s == math.inf else window.until_s
        edges = written(from_s, zone), written(until_s, zone), from_s, until_s
        made.window = ReportedWindow(window.kind, zone, *edges, window.until_s <= now)
        made.budget_minutes = float(allowed * Fraction(str(round(until_s - from_s, 3))) / 60)
    return made


class Reporter:
    """Reports from one snapshot of the ledger. What objectives share is read once."""

    def __init__(self, connection: Connection, state: Path, now: float) -> None:
        self.connection, self.now = connection, now
        self._state = state
        self._known = coverage.known(connection)
        self._gaps = coverage.gaps(connection, 0, math.inf, now)
        self._tainted: dict[tuple[float, float], TaintedAnswers] = {}

    def report(
        self, objective: Objective, window: Window, events: Events | None = None
    ) -> SloReport:
        """`events` are for a caller that has counted them already."""
        # Once single requests have expired, an edge moves back to a stored period's, and says so.
        edges = window.from_s, window.until_s
        from_s, until_s = (periods.align(self.connection, at_s) for at_s in edges)
        if events is None:
            events = objectives.count(self.connection, objective, from_s, until_s)
        window = replace(window, from_s=from_s, until_s=until_s)
        made = report(objective, events, window, self.now)
        gaps = [own for gap in self._gaps if (own := _within(gap, from_s, until_s))]
        made.incomplete = bool(gaps) or self._known is None
        made.gaps, made.gap_count = gaps[-MOST_GAPS:], len(gaps)
        made.gap_s = round(sum(gap.until_s - gap.from_s for gap in gaps), 3)
        made.records_lost = sum(gap.records_lost or 0 for gap in gaps)
        made.records_from_s = self._known[0] if self._known else None
        if edges not in self._tainted:
            self._tainted[edges] = TaintedAnswers(self.connection, self._state, window)
        made.tainted = self._tainted[edges].of(objective)
        return made


def _within(gap: Gap, from_s: float, until_s: float) -> Gap | None:
    # A record that was lost may have ended at the gap's very last moment.
    reaches = gap.until_s >= from_s if gap.cause == "lost" else gap.until_s > from_s
    if not reaches or gap.from_s >= until_s:
        return None
    return replace(gap, from_s=max(gap.from_s, from_s), until_s=min(gap.until_s, until_s))
