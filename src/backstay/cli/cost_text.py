"""Lays a cost report out for a terminal. No number is ever cut short to fit."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

from backstay.cli.columns import columns
from backstay.config.faults import printable
from backstay.records.cost import Charge, CostReport, PerMillion, Serving

_UNKNOWN = "unknown"


def lines(report: CostReport, by: str | None) -> Iterator[str]:
    zone = ZoneInfo(report.time_zone)
    start, end = (
        f"{datetime.fromtimestamp(s, zone):%Y-%m-%d %H:%M}" for s in (report.from_s, report.until_s)
    )
    flag = ": INCOMPLETE" if report.incomplete else ""
    yield f"Cost in {report.currency}, {start} to {end} ({report.time_zone}){flag}"
    if (serving := report.serving) and serving.paid is not None:
        if by in (None, "serving"):
            yield from _serving(serving)
        if by in (None, "serving", "replica"):
            yield from _replicas(serving)
            yield from _paragraph(f"Method: {serving.method}")
    if by not in ("serving", "replica"):
        yield from _charges(report, by)
    for note in report.notes:
        yield from _paragraph(note)


def _serving(serving: Serving) -> Iterator[str]:
    paid = serving.paid or 1
    rows = [
        [part, _count(serving.attempts.get(part), ""), _money(cost), f"{cost / paid:.1%}"]
        for part, cost in serving.parts.items()
    ]
    rows.append(["paid", "", _money(serving.paid), ""])
    yield from _table(["GPU time", "Attempts", "Cost", "Share"], rows)
    rows = []
    for model in serving.models:
        rows.append([model.model, "answers", _money(model.answers), *_rates(model.per_million)])
        rows.append(["", "all in", _money(model.all_in), *_rates(model.per_million_all_in)])
    if serving.unassigned:
        rows.append(["(no model)", "all in", _money(serving.unassigned), "", "", ""])
    header = ["Model", "Counting", "Cost", "Input / 1M", "Cached / 1M", "Output / 1M"]
    yield from _table(header, rows, names=2)


def _replicas(serving: Serving) -> Iterator[str]:
    rows = [
        [
            r.replica,
            *map(_money, (r.gpu_hours, r.paid, r.parts.get("answers"), r.parts.get("idle"))),
        ]
        for r in serving.replicas
    ]
    yield from _table(["Replica", "GPU-hours", "Paid", "Answers", "Idle"], rows)


def _charges(report: CostReport, by: str | None) -> Iterator[str]:
    charges = report.charges
    for name, keys, found in (
        ("tenant", ["tenant"], charges.by_tenant),
        ("model", ["model"], charges.by_model),
        ("day", ["day"], charges.by_day),
        ("session", ["session", "tenant"], charges.by_session),
        ("detail", ["day", "tenant", "model"], charges.detail),
    ):
        if by == name or (by is None and name != "detail"):
            rows = [[*(getattr(row, key) or "-" for key in keys), *_cells(row)] for row in found]
            header = [*map(str.title, keys), "Requests", "Input", "Cached", "Output", "Charge"]
            yield from _table(header, rows, names=len(keys))
    if by != "session" and charges.total.requests:
        free = charges.uncharged_requests
        yield from _paragraph(
            f"Charged: {_cells(charges.total)[-1]} for {charges.total.requests:,} request(s)"
            f"{'' if free is None else f'; {free:,} more were free'}. {charges.method}"
        )
    if by in (None, "model") and charges.total.requests and charges.total.charge is not None:
        rows = [
            [row.model or "-", *map(_money, (row.saved, row.could_save, row.could_save_at_most))]
            for row in charges.by_model
        ]
        yield from _table(["Prefix caching", "Saved", "Could save", "At most"], rows)
        yield from _paragraph(f"Method: {charges.caching_method}")


def _cells(row: Charge) -> list[str]:
    counts = row.requests, row.input_tokens, row.cached_tokens, row.output_tokens
    is_partial = row.charge is not None and row.unpriced_requests > 0
    return [*map(_count, counts), "at least " * is_partial + _money(row.charge)]


def _rates(rates: PerMillion | None) -> list[str]:
    return [_money(getattr(rates, kind, None)) for kind in PerMillion.__struct_fields__]


def _count(count: int | None, absent: str = _UNKNOWN) -> str:
    return absent if count is None else f"{count:,}"


def _money(amount: Decimal | None) -> str:
    """Cents, and for less than one whole, enough places to show three digits."""
    if amount is None:
        return _UNKNOWN
    places = max(2, 2 - amount.adjusted()) if amount else 2
    whole, _, rest = f"{amount:,.{places}f}".partition(".")
    return f"{whole}.{rest.rstrip('0'):0<2}"


def _table(header: list[str], rows: Sequence[list[str]], names: int = 1) -> Iterator[str]:
    """The first `names` columns are text, and the rest are numbers."""
    if rows:
        yield ""
        yield from columns([header, *rows], range(names, len(header)))


def _paragraph(text: str) -> Iterator[str]:
    yield ""
    width = max(40, min(100, shutil.get_terminal_size().columns))
    yield from textwrap.wrap(printable(text), width, break_on_hyphens=False)
