"""The time that a cost report covers, as a user asks for it and as the totals can give it."""

import math
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sqlalchemy import Connection

from backstay.config.costs import parse_zone
from backstay.config.slo import Objective
from backstay.ledger import marks
from backstay.ledger.questions import Question
from backstay.ledger.tables import DAY_S, MINUTE_S, QUARTER_S
from backstay.records.problem import Problem

_DEFAULT = Objective(name="cost", target=0.999, window=30 * DAY_S)  # only its window is used


class Asked(NamedTuple):
    """A window in the user's own words."""

    start: str | None = None
    until: str | None = None
    month: str | None = None
    window: str | None = None
    time_zone: str | None = None


class Window(NamedTuple):
    from_s: int
    until_s: int
    zone: ZoneInfo

    def days(self) -> Iterator[tuple[date, int, int]]:
        day, from_s = datetime.fromtimestamp(self.from_s, self.zone).date(), self.from_s
        while from_s < self.until_s:
            until_s = min(self.until_s, midnight_s(day + timedelta(1), self.zone))
            yield day, from_s, until_s
            day, from_s = day + timedelta(1), until_s


def midnight_s(day: date, zone: ZoneInfo) -> int:
    return int(datetime.combine(day, time(), zone).timestamp())


def resolve(connection: Connection, asked: Asked, default_zone: str, now: float) -> Window:
    """Widened to whole minutes, or to quarters of an hour where minutes are no longer kept."""
    try:
        zone = parse_zone(default_zone if asked.time_zone is None else asked.time_zone)
    except ValueError as error:
        raise Problem(f"the time zone is not known; {error}") from None
    from_s, until_s = _edges(asked, zone, now)
    if from_s > now:
        raise Problem("the window begins in the future; give an earlier one")
    until_s = min(until_s, math.floor(now) + 1)
    step_s = _step_s(connection, until_s)
    return Window(floor(connection, from_s), math.ceil(until_s / step_s) * step_s, zone)


def floor(connection: Connection, at_s: float) -> int:
    step_s = _step_s(connection, at_s)
    return int(at_s // step_s) * step_s


def _step_s(connection: Connection, at_s: float) -> int:
    return MINUTE_S if at_s >= marks.read(connection, marks.MINUTES_FROM) else QUARTER_S


def _edges(asked: Asked, zone: ZoneInfo, now: float) -> tuple[float, float]:
    """Read as `slo report` reads it, so that a bill and its SLA statement cover the same time."""
    question = Question(
        window=asked.window, month=asked.month, since=asked.start, until=asked.until
    )
    found = question.window_of(_DEFAULT.model_copy(update={"time_zone": zone.key}), now)
    return found.from_s, found.until_s
