"""Whether the error budgets leave room for a release."""

from msgspec import Struct

from backstay.ledger.reports import SloReport


class GateVerdict(Struct):
    ok: bool
    reasons: list[str]  # why not
    warnings: list[str]
    objectives: list[SloReport]


def judge(reports: list[SloReport], *, strict: bool) -> GateVerdict:
    """A budget with exactly nothing left is spent. What is unknown stops a release if `strict`."""
    spent = [
        f"{r.name} has spent its budget: {r.bad:,} bad, of {r.budget:,.10g} allowed"
        for r in reports
        if r.spent
    ]
    doubts = [f"{r.name} has no events in its window" for r in reports if not r.eligible]
    doubts += (f"{r.name} has an incomplete window" for r in reports if r.incomplete)
    reasons, warnings = (spent + doubts, []) if strict else (spent, doubts)
    return GateVerdict(not reasons, reasons, warnings, reports)
