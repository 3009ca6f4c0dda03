"""Rolling and calendar windows, in a time zone. Each includes its start and excludes its end."""

import math
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo

from msgspec import Struct

from backstay.config.slo import Objective


class Window(Struct, frozen=True):
    kind: Literal["rolling", "day", "week", "month", "quarter", "fixed"]
    from_s: float
    until_s: float  # infinity is up to now
    time_zone: str


def zone_of(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)


def current(objective: Objective, now: float) -> Window:
    if objective.calendar:
        today = datetime.fromtimestamp(now, zone_of(objective.time_zone)).date()
        return calendar(objective.calendar, today, objective.time_zone)
    return Window("rolling", max(0, now - objective.window), math.inf, objective.time_zone)


def calendar(unit: Literal["day", "week", "month", "quarter"], day: date, zone: str) -> Window:
    """The period that holds this day. A week begins on Monday."""
    if unit in ("day", "week"):
        first = day - timedelta(day.weekday() if unit == "week" else 0)
        following = first + timedelta(7 if unit == "week" else 1)
    else:
        months = 3 if unit == "quarter" else 1
        first = date(day.year, (day.month - 1) // months * months + 1, 1)
        following = (first + timedelta(31 * months)).replace(day=1)
    # Where the clocks skip or repeat midnight, this is still the day's first moment.
    from_s, until_s = (
        datetime.combine(edge, time(), zone_of(zone)).timestamp() for edge in (first, following)
    )
    return Window(unit, from_s, until_s, zone)


def written(at_s: float, zone: str) -> str:
    """In ISO 8601, with the zone's offset."""
    try:
        return datetime.fromtimestamp(at_s, zone_of(zone)).isoformat(timespec="seconds")
    except (OverflowError, ValueError, OSError):
        return "?"
