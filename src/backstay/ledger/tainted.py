"""Counts a window's answers that came from a replica which was later found to be corrupted."""

import math
from collections import Counter
from pathlib import Path

import msgspec
from sqlalchemy import Connection

from backstay.config.slo import Objective
from backstay.ledger import marks, requests, tables
from backstay.ledger.windows import Window
from backstay.policy.taint import is_tainted
from backstay.records.problem import Problem
from backstay.records.request import RequestRecord
from backstay.records.taint import Taint
from backstay.storage.taints import read_taints

# This needs each request's own row, so it is bounded to keep a report quick.
MOST_TAINTS = 20
MOST_ROWS = 20_000
_LONGEST_REQUEST_S = 7200  # the default deadline


class Tainted(msgspec.Struct):
    """These answers stay in the counts as they ended, since not every one was wrong."""

    answers: int = 0
    counted_good: int = 0
    is_partial: bool = False  # there may be more
    windows: list[Taint] = []
    problem: str = ""  # why the windows cannot be read


class TaintedAnswers:
    """Those of one window, for any scope."""

    def __init__(self, connection: Connection, state: Path, window: Window) -> None:
        self._problem = ""
        try:
            taints = read_taints(state)
        except Problem as problem:
            taints, self._problem = [], str(problem)
        taints = [
            taint
            for taint in taints
            if taint.from_s < window.until_s and _last_end_s(taint) > window.from_s
        ]
        self._is_partial = bool(self._problem) or len(taints) > MOST_TAINTS
        self._taints: list[Taint] = []
        found: dict[str, RequestRecord] = {}
        kept_from_s, rows_left = marks.read(connection, marks.REQUESTS_FROM), MOST_ROWS
        for taint in reversed(taints[-MOST_TAINTS:]):
            rows = _candidates(connection, taint, window, rows_left + 1)
            own = {record.id: record for record in rows if is_tainted(record, taint)}
            is_gone = max(taint.from_s, window.from_s) < kept_from_s
            if own or taint.until_s is None or taint.until_s >= window.from_s:
                self._taints.insert(0, taint)
                self._is_partial |= is_gone or len(rows) > rows_left
            rows_left = max(0, rows_left - len(rows))
            found |= own
        self._counts = Counter((r.tenant, r.model, r.version, r.outcome) for r in found.values())

    def of(self, objective: Objective) -> Tainted:
        taints = [
            taint for taint in self._taints if objective.version in (None, taint.identity.version)
        ]
        tainted = Tainted(0, 0, self._is_partial, taints, self._problem)
        scope = objective.tenant, objective.model, objective.version
        for (*names, outcome), answers in self._counts.items():
            if all(own in (None, name) for own, name in zip(scope, names, strict=True)):
                tainted.answers += answers
                tainted.counted_good += answers * (outcome == "good")
        return tainted


def _last_end_s(taint: Taint) -> float:
    return math.inf if taint.until_s is None else taint.until_s + _LONGEST_REQUEST_S


def _candidates(
    connection: Connection, taint: Taint, window: Window, most: int
) -> list[RequestRecord]:
    c = tables.requests.c
    from_s, until_s = max(taint.from_s, window.from_s), min(_last_end_s(taint), window.until_s)
    query = requests.ended_in(from_s, until_s)
    if taint.until_s is not None:
        query = query.where(c.ended_s - c.duration_s <= taint.until_s)
    replica = msgspec.json.encode(taint.replica).decode()
    query = query.where(c.attempts.contains(replica, autoescape=True))
    return list(requests.read(connection, query.limit(most)))
