"""Reports on objectives, for people and for spreadsheets."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from backstay.cli.columns import columns
from backstay.config.faults import printable
from backstay.ledger.release_gate import GateVerdict
from backstay.ledger.reports import SloReport
from backstay.ledger.windows import written
from backstay.tables.writing import Cell, csv_text

_SHOWN = 5  # gaps, and windows of wrong answers
_CAUSES = {
    "down": "no gateway was recording",
    "lost": "records were lost",
    "expired": "totals are no longer kept",
}
_APART = ("cancelled", "unauthenticated", "malformed", "over_quota", "client_retry")
_PLAIN_COLUMNS = (
    *("tenant", "name", "kind", "model", "version", "target", "threshold_s"),
    *("eligible", "good", "bad", "sli", "met", "budget", "budget_left", "burn"),
    *("over_quota", "cancelled", "client_retries", "incomplete", "gap_s", "records_lost"),
)
_FIGURES = ("Target", "SLI", "Good", "Bad", "Budget", "Left", "Burn", "Result")


def reports(found: list[SloReport]) -> str:
    lines = _table(("Objective", *_FIGURES), [(r.name, *_figures(r)) for r in found], names=1)
    for r in found:
        notes = [*_rules(r), *_excluded(r), *_coverage(r), *_tainted(r)]
        lines += ["", f"{r.name}: {_subject(r)}", *(f"  {note}" for note in notes)]
    return "\n".join(map(printable, lines))


def statement(found: list[SloReport]) -> str:
    if not found:
        return "There is no tenant to make a statement for; add tenants to the config."
    header = "Tenant", "Objective", *_FIGURES, "Apart", "Tainted"
    rows = [
        (r.tenant or "", r.name, *_figures(r), f"{sum(r.excluded.values()):,}", _answers(r))
        for r in found
    ]
    lines = _table(header, rows, names=2)
    for r in {r.name: r for r in found}.values():
        lines += ["", f"{r.name}: {_subject(r, with_tenant=False)}"]
        lines += (f"  {note}" for note in (*_rules(r), *_coverage(r)))
    if any(_answers(r) != "0" for r in found):
        lines += ["", "Tainted answers came from a replica that was later found to be corrupted."]
    return "\n".join(map(printable, lines))


def gate(verdict: GateVerdict) -> str:
    rows = [(r.name, *_figures(r)) for r in verdict.objectives]
    lines = [*_table(("Objective", *_FIGURES), rows, names=1), ""]
    lines += (f"warning: {warning}" for warning in verdict.warnings)
    lines += (f"Freeze releases: {reason}." for reason in verdict.reasons)
    lines += ["No budget is spent, so releases may go on."] * verdict.ok
    return "\n".join(map(printable, lines))


def as_csv(found: list[SloReport]) -> str:
    def row(r: SloReport) -> Iterator[Cell]:
        yield from (getattr(r, column) for column in _PLAIN_COLUMNS)
        yield from (r.excluded.get(name, 0) for name in _APART)
        yield from (r.tainted.answers, r.tainted.is_partial) if r.tainted else (None, None)
        zone = r.window.time_zone if r.window else None
        yield from (r.window.since, r.window.until, zone) if r.window else (None, None, None)
        yield None if r.records_from_s is None else written(r.records_from_s, zone or "UTC")

    header = [*_PLAIN_COLUMNS, *(f"excluded_{name}" for name in _APART)]
    header += ["tainted", "tainted_is_partial", "from", "until", "time_zone", "records_from"]
    return csv_text(header, [list(row(r)) for r in found])


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], *, names: int) -> list[str]:
    right = [place for place, title in enumerate(header) if place >= names and title != "Result"]
    return list(columns([header, *rows], right))


def _figures(r: SloReport) -> tuple[str, ...]:
    target = Decimal(str(r.target)).scaleb(2)
    sli = burn = "undefined"
    result = "no events"
    if r.burn is not None:
        # Rounded down, so that a target that was missed never looks met.
        places = max(3, -int(target.as_tuple().exponent))
        sli = f"{Decimal(r.good * 10 ** (places + 2) // r.eligible).scaleb(-places).normalize():f}%"
        burn = _number(r.burn)
        result = "missed" if not r.met else "met, budget spent" if r.spent else "met"
    counts = f"{r.good:,}", f"{r.bad:,}", _number(r.budget), _number(r.budget_left)
    return f"{target:f}%", sli, *counts, burn, result + ", incomplete" * r.incomplete


def _number(value: float) -> str:
    return f"{value:.2g}" if abs(value) < 0.01 else f"{value:,.3f}".rstrip("0").rstrip(".")


def _subject(r: SloReport, *, with_tenant: bool = True) -> str:
    most = f"{(r.threshold_s or 0) * 1000:.0f} ms"
    what = {
        "completion": "requests that finish normally",
        "first_token": f"streams whose first token comes within {most}",
        "token_gap": f"streams with at most {most} between tokens, on average",
        "throughput": "minutes of demand in which the promised tokens were delivered",
    }[r.kind]
    keys = ["tenant"] * with_tenant + ["model", "version"]
    return what + "".join(f", {key} {name}" for key in keys if (name := getattr(r, key)))


def _rules(r: SloReport) -> Iterator[str]:
    if (window := r.window) is None:
        yield "Window: the whole file."
    else:
        kind = window.kind if window.kind in ("rolling", "fixed") else f"calendar {window.kind}"
        so_far = "" if window.is_over or window.kind == "rolling" else ", so far"
        yield f"Window: {window.since} to {window.until} ({kind}, {window.time_zone}{so_far})."
        yield f"The target allows {_number(r.budget_minutes or 0)} minutes of total outage."
    if r.kind == "completion":
        quota, cancelled = (
            "are set apart" if rule == "apart" else "count as bad"
            for rule in (r.over_quota, r.cancelled)
        )
        yield f"Over-quota 429s {quota}. Cancelled requests {cancelled}."
    yield f"Client retries are {'set apart' if r.client_retries == 'apart' else 'counted'}."


def _excluded(r: SloReport) -> Iterator[str]:
    if r.excluded:
        counts = (f"{n:,} {name.replace('_', ' ')}" for name, n in r.excluded.items())
        yield f"Apart: {', '.join(counts)}."
    if r.rows_outside_window:
        yield f"Rows outside the window: {r.rows_outside_window:,}."


def _coverage(r: SloReport) -> Iterator[str]:
    if r.window is None:
        return
    zone = r.window.time_zone
    if r.records_from_s is not None and r.records_from_s > r.window.from_s:
        yield f"Records begin at {written(r.records_from_s, zone)}."
    if r.incomplete and not r.gaps:
        yield "Incomplete: no gateway has recorded anything yet."
    elif r.incomplete:
        gaps = f"{r.gap_count:,} gap{'s' * (r.gap_count > 1)}"
        latest = f", of which the last {_SHOWN} are" if r.gap_count > _SHOWN else ""
        yield f"Incomplete: {_number(r.gap_s)} s in {gaps}{latest}:"
    for gap in r.gaps[-_SHOWN:]:
        lost = f" ({gap.records_lost:,})" if gap.records_lost else ""
        span = f"{written(gap.from_s, zone)} to {written(gap.until_s, zone)}"
        yield f"  {span}: {_CAUSES[gap.cause]}{lost}"


def _answers(r: SloReport) -> str:
    return f"{r.tainted.answers:,}{'+' * r.tainted.is_partial}" if r.tainted else "0"


def _tainted(r: SloReport) -> Iterator[str]:
    if not (r.tainted and r.window):
        return
    if r.tainted.problem:
        yield f"Answers from corrupted replicas are unknown: {r.tainted.problem}"
    elif r.tainted.answers or r.tainted.is_partial:
        yield (
            f"Answers from a replica later found corrupted: {_answers(r)}, of which "
            f"{r.tainted.counted_good:,} ended as good. `backstay tainted` lists them."
        )
        for taint in r.tainted.windows[-_SHOWN:]:
            zone = r.window.time_zone
            until = "now" if taint.until_s is None else written(taint.until_s, zone)
            yield f"  {written(taint.from_s, zone)} to {until}: {taint.replica}"
