"""Sums reports up. Each share is named for what it divides by, since callers choose to report."""

import math
from collections import Counter

from msgspec import Struct
from sqlalchemy import Connection

from backstay.ledger import coverage, feedback, periods, totals
from backstay.ledger.totals import Scope
from backstay.records.feedback import CATEGORIES, KEPT_S, Category

NOTE = "These shares count what callers chose to report, and not how often answers are wrong."


class Share(Struct):
    category: Category
    reports: int
    share_of_reports: float | None
    share_of_requests_reported: float | None  # of all requests, those reported as this


class Summary(Struct):
    """Of the requests that ended since `from_s`, and the reports on those."""

    from_s: float
    requests: int
    reports: int  # less those rejected
    rejected: int
    share_of_requests_reported: float | None
    categories: list[Share]
    incomplete: bool  # records of some requests may be missing
    note: str = NOTE


def summarise(connection: Connection, scope: Scope, now: float) -> Summary:
    found = feedback.read(connection, scope, now)
    from_s = periods.align(connection, now - KEPT_S)
    found = [report for report in found if report.ended_s >= from_s]
    counts = Counter(report.category for report in found if report.state != "rejected")
    reports = counts.total()
    requests = sum(
        total.requests
        for total in totals.read(connection, scope, from_s, math.inf)
        if total.outcome != "unauthenticated"  # nobody can report one
    )
    shares = [
        Share(name, counts[name], _share(counts[name], reports), _share(counts[name], requests))
        for name in CATEGORIES
    ]
    known = coverage.known(connection)
    gaps = known and coverage.gaps(connection, max(from_s, known[0]), known[1])
    rejected = len(found) - reports
    return Summary(
        from_s, requests, reports, rejected, _share(reports, requests), shares, bool(gaps)
    )


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
