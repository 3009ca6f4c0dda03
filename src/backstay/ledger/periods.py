"""Covers a window with as few stored periods as it can, and single requests at its edges."""

import math
from collections.abc import Sequence

from sqlalchemy import Connection

from backstay.ledger import marks
from backstay.ledger.tables import MINUTE_S, PERIODS_S, QUARTER_S

REQUESTS = 0  # in place of a period
Piece = tuple[int, float, float]  # a period's length, and from when until when


def align(connection: Connection, at_s: float) -> float:
    """The latest time, up to `at_s`, at which the ledger can still begin or end a window."""
    # An end needs the requests of its whole minute.
    if at_s == math.inf or at_s - at_s % MINUTE_S >= marks.read(connection, marks.REQUESTS_FROM):
        return at_s
    period_s = MINUTE_S if at_s >= marks.read(connection, marks.MINUTES_FROM) else QUARTER_S
    return at_s // period_s * period_s


def pieces(from_s: float, until_s: float, periods_s: Sequence[int] = PERIODS_S) -> list[Piece]:
    """`periods_s` are the shortest first. An `until_s` of infinity needs no edge there."""
    if from_s >= until_s:
        return []
    if not periods_s:
        return [(REQUESTS, from_s, until_s)]
    *shorter, period_s = periods_s
    first_s = math.ceil(from_s / period_s) * period_s
    last_s = until_s if until_s == math.inf else until_s // period_s * period_s
    if first_s >= last_s:
        return pieces(from_s, until_s, shorter)
    middle = period_s, first_s, last_s
    return [*pieces(from_s, first_s, shorter), middle, *pieces(last_s, until_s, shorter)]
