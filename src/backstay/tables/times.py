"""Times as ISO text, spreadsheet dates or epoch numbers. A ValueError is worded as in numbers."""

import contextlib
import re
from datetime import UTC, datetime, tzinfo

from backstay.tables.numbers import Numbers

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATE_AND_CLOCK = re.compile(
    r"(\w+)(?:[-/.]|\.? )(\w+)(?:[-/.]|[.,]? )([0-9]+)"
    r"(?:(?:t|,? +)([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?) ?([ap]m)?"
    r" ?(z|utc|gmt|[-+][0-9:]+)?)?",
    re.ASCII,
)
_ISO_START = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{8}T")
_MEND = "write times like 2026-01-31 18:15:46.68"
_DAY_S = 86400
# The ranges do not overlap, so a number's size gives its unit: (from, to, seconds each, at zero).
_DAY_NUMBER, _FROM_ZERO = "a spreadsheet's day number", "seconds from a start"
_SCALES = {
    _DAY_NUMBER: (25569, 73051, _DAY_S, -25569 * _DAY_S),  # 1970 to 2100
    "epoch seconds": (1e8, 1e10, 1, 0),
    "epoch milliseconds": (1e11, 1e13, 1e-3, 0),
    "epoch microseconds": (1e14, 1e16, 1e-6, 0),
    "epoch nanoseconds": (1e17, 1e19, 1e-9, 0),
}


class Unplaced(ValueError):
    """It is a time of some sort, but which moment it names is in doubt."""


class Times:
    """One column's times, as Unix time."""

    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._form: str | None = None
        self._day_first: bool | None = None

    def read(self, cell: object, zone: tzinfo = UTC, *, from_zero: bool = False) -> float:
        """`zone` is for times that name none. `from_zero` allows small numbers, as seconds."""
        if isinstance(cell, str) and len(cell) <= 64 and (moment := self._written(cell.strip())):
            form = "a time with a zone" if moment.tzinfo else "a time with no zone"
            time_s = moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
        else:
            form, time_s = self._numeric(cell, from_zero)
        if form == _DAY_NUMBER:  # a wall clock's time, which spreadsheets keep to the millisecond
            time_s = datetime.fromtimestamp(round(time_s, 3), UTC).replace(tzinfo=zone).timestamp()
        self._form = self._form or form
        if form != self._form:
            raise Unplaced(f"is {form}, but the first row has {self._form}; write all alike")
        return time_s

    def check(self, cell: object) -> None:
        """For a reader that does not need the moment: refuse only what is no time at all."""
        with contextlib.suppress(Unplaced):
            self.read(cell)

    def _numeric(self, cell: object, from_zero: bool) -> tuple[str, float]:
        try:
            number = self._numbers.read(cell)
        except ValueError:
            if isinstance(cell, str) and re.fullmatch(r"(?i)[0-9]+:[0-9:.,]+\s?([ap]m)?", cell):
                cause = "has no date, which a spreadsheet may have hidden when it saved"
                raise Unplaced(f"{cause}; {_MEND}") from None
            if isinstance(cell, str) and re.fullmatch(r"[0-9]{1,3}[.,][0-9]{3}", cell):
                raise Unplaced(f"is not a time; {_MEND}, or remove the row") from None
            raise ValueError(f"is not a time; {_MEND}, or remove the row") from None
        is_small = number < (1e8 if self._form == _FROM_ZERO else _SCALES[_DAY_NUMBER][0])
        if from_zero and number >= 0 and is_small:
            return _FROM_ZERO, number
        for form, (low, high, unit_s, zero_s) in _SCALES.items():
            if low <= number < high:
                return form, round(number * unit_s + zero_s, 6)
        raise Unplaced(f"is neither an epoch time nor a spreadsheet's date; {_MEND}")

    def _written(self, text: str) -> datetime | None:
        if _ISO_START.match(text):
            try:
                return datetime.fromisoformat(text)
            except ValueError:
                pass  # perhaps a 12-hour clock, or a zone by name
        match = _DATE_AND_CLOCK.fullmatch(re.sub(r"\s", " ", text.lower()))
        if not match or not (date := self._date(text, *match.groups()[:3])):
            return None
        hour = int(match[4] or 0)
        if match[6] and hour <= 12:
            hour = hour % 12 + 12 * (match[6] == "pm")
        zone = "Z" if match[7] in ("z", "utc", "gmt") else match[7] or ""
        try:
            return datetime.fromisoformat(f"{date}T{hour:02}{match[5] or ':00'}{zone}")
        except ValueError:
            raise ValueError(f"is no real date and time; {_MEND}") from None

    def _date(self, text: str, first: str, second: str, third: str) -> str | None:
        """The date in ISO form, or None if these are not a date's parts."""
        if first.isdigit() and len(first) == 4:
            year, month, day = first, second, third
        elif len(third) not in (2, 4):
            return None
        elif first.isdigit() and second.isdigit():
            if len(first) > 2 or len(second) > 2:
                return None
            day_first = self._is_day_first(int(first), int(second), dotted=text[len(first)] == ".")
            year, month, day = (third, second, first) if day_first else (third, first, second)
        else:
            year, month, day = (third, second, first) if first.isdigit() else (third, first, second)
        if month[:3] in _MONTHS:
            month = str(_MONTHS.index(month[:3]) + 1)
        if not (month + day).isdigit():
            return None
        return f"{int(year) + 2000 * (len(year) == 2):04}-{int(month):02}-{int(day):02}"

    def _is_day_first(self, first: int, second: int, *, dotted: bool) -> bool:
        if self._day_first is None:
            if first == second:
                return True
            if not dotted and max(first, second) <= 12:
                raise Unplaced(f"is ambiguous, since the day or the month may be first; {_MEND}")
            self._day_first = second <= 12
        return self._day_first
