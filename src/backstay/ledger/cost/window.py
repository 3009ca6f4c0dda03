"""The time that a cost report covers, as a user asks for it and as the totals can give it."""

import math
import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sqlalchemy import Connection

from backstay.config.costs import parse_zone
from backstay.config.values import parse_duration
from backstay.ledger import marks
from backstay.ledger.tables import MINUTE_S, QUARTER_S
from backstay.records.problem import Problem

DEFAULT_LAST = "30d"


class Asked(NamedTuple):
    """A window in the user's own words."""

    start: str | None = None
    until: str | None = None
    month: str | None = None
    last: str | None = None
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
    if from_s >= until_s:
        raise Problem("the window ends before it begins; `until` is not part of it, so move that")
    until_s = min(until_s, math.floor(now) + 1)
    step_s = _step_s(connection, until_s)
    return Window(floor(connection, from_s), math.ceil(until_s / step_s) * step_s, zone)


def floor(connection: Connection, at_s: float) -> int:
    step_s = _step_s(connection, at_s)
    return int(at_s // step_s) * step_s


def _step_s(connection: Connection, at_s: float) -> int:
    return MINUTE_S if at_s >= marks.read(connection, marks.MINUTES_FROM) else QUARTER_S


def _edges(asked: Asked, zone: ZoneInfo, now: float) -> tuple[float, float]:
    if asked.month is not None:
        if (asked.start, asked.until, asked.last) != (None, None, None):
            raise Problem("`month` is a whole window; leave out `from`, `until` and `last`")
        if not (match := re.fullmatch(r"(19[7-9][0-9]|2[0-9]{3})-(0?[1-9]|1[0-2])", asked.month)):
            raise Problem("`month` is not a month; write one such as 2026-01")
        first = date(int(match[1]), int(match[2]), 1)
        return midnight_s(first, zone), midnight_s((first + timedelta(31)).replace(day=1), zone)
    until_s = now if asked.until is None else _moment("until", asked.until, zone)
    if asked.start is not None:
        if asked.last is not None:
            raise Problem("`from` and `last` both say where the window begins; leave one out")
        return _moment("from", asked.start, zone), until_s
    try:
        last_s = parse_duration(DEFAULT_LAST if asked.last is None else asked.last)
    except ValueError as error:
        raise Problem(f"`last` cannot be used; {error}") from None
    return max(0, until_s - last_s), until_s


def _moment(name: str, text: str, zone: ZoneInfo) -> float:
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        moment = datetime.min
    if not 1970 <= moment.year < 3000:
        raise Problem(f"`{name}` is not a time; write one such as 2026-01-31 or 2026-01-31T18:00")
    return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
