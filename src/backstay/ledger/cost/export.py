"""One of a cost report's tables, as CSV. An empty cell is unknown."""

from typing import Literal, get_args

from msgspec.structs import astuple

from backstay.records.cost import Charge, CostReport, Part, Serving
from backstay.records.problem import Problem
from backstay.tables.writing import Cell, csv_text

By = Literal["detail", "tenant", "model", "day", "session", "serving", "replica"]

_OF_GPUS = ("serving", "replica")
_KINDS = ("input", "cached", "output")
_Table = tuple[list[str], list[list[Cell]]]


def check(report: CostReport, by: By | None) -> None:
    """Raises Problem if the report has no such table."""
    if report.serving is None and by in _OF_GPUS:
        raise Problem("GPU cost is the whole fleet's; leave out the tenant and the session")


def export(report: CostReport, by: By) -> str:
    check(report, by)
    if report.serving and by in _OF_GPUS:
        header, rows = (_models if by == "serving" else _replicas)(report.serving)
    else:
        header, rows = _charges(report, by)
    return csv_text(
        [*header, "currency", "incomplete"],
        ([*row, report.currency, report.incomplete] for row in rows),
    )


def _charges(report: CostReport, by: By) -> _Table:
    keys = {"detail": ["day", "tenant", "model"], "session": ["tenant", "session"]}.get(by, [by])
    header = [*keys, *Charge.__struct_fields__[4:]]
    rows = getattr(report.charges, by if by == "detail" else f"by_{by}")
    return header, [[getattr(row, name) for name in header] for row in rows]


def _models(serving: Serving) -> _Table:
    header = ["model", *(f"{kind}_tokens" for kind in _KINDS), "answers", "all_in"]
    header += (f"{kind}_per_million{basis}" for basis in ("", "_all_in") for kind in _KINDS)
    rows = []
    for model in serving.models:
        row: list[Cell] = list(astuple(model)[:-2])
        for rates in (model.per_million, model.per_million_all_in):
            row += astuple(rates) if rates else [None] * len(_KINDS)
        rows.append(row)
    return header, rows


def _replicas(serving: Serving) -> _Table:
    return ["replica", "gpu_hours", "paid", *get_args(Part)], [
        [r.replica, r.gpu_hours, r.paid, *map(r.parts.get, get_args(Part))]
        for r in serving.replicas
    ]
