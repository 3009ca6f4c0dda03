"""Reports on a CSV or JSON Lines file that has a row for each request."""

import os
from collections import Counter
from pathlib import Path
from typing import get_args

from backstay.config.slo import Objective
from backstay.ledger import objectives, reports
from backstay.ledger.windows import Window, zone_of
from backstay.records.problem import Problem
from backstay.records.request import OVER_QUOTA, Outcome
from backstay.tables.rows import read_rows

_OUTCOMES = {name: name for name in get_args(Outcome)} | {"canceled": "cancelled"}
_NOT_A_RETRY = ("", "0", "0.0", "false", "no")


def report_file(
    path: Path, objective: Objective, window: Window | None, now: float
) -> reports.SloReport:
    """With no window the whole file counts, so a time need not say which moment it is."""
    if objective.kind != "completion":
        raise Problem(f"a file has only outcomes, and {objective.name} needs more; use the ledger")
    scope = {key: own for key in ("tenant", "model", "version") if (own := getattr(objective, key))}
    columns = ["time", "outcome", *scope]
    columns += ["reason"] * (objective.over_quota == "apart")
    columns += ["client_retry"] * (objective.client_retries == "apart")
    endings: Counter[tuple[str, str, bool]] = Counter()
    zone, outside = zone_of(objective.time_zone), 0
    for row in () if _is_empty_log(path) else read_rows(path, {"outcomes": columns}):
        outcome = row.choice("outcome", _OUTCOMES)
        if window is None:
            row.check_time("time")
        elif not window.from_s <= row.time_s("time", zone, from_zero=True) < window.until_s:
            outside += 1
            continue
        if all(row.text(key) == name for key, name in scope.items()):
            reason = row.text("reason").lower()
            is_retry = row.text("client_retry").lower() not in _NOT_A_RETRY
            endings[outcome, reason if reason in OVER_QUOTA else "", is_retry] += 1
    events = objectives.sort(objective, ((*ending, n) for ending, n in endings.items()))
    made = reports.report(objective, events, window, now)
    made.rows_outside_window = outside
    return made


def _is_empty_log(path: Path) -> bool:
    """JSON Lines has no header, so an empty file is a valid one."""
    is_log = path.suffix.lower() in (".jsonl", ".ndjson")
    return is_log and os.path.isfile(path) and not os.path.getsize(path)
