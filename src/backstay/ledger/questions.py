"""Turns what an operator asks of a report into objectives and their windows."""

import math
import re
from datetime import date, datetime, timedelta

from msgspec import Struct
from pydantic import ValidationError

from backstay.config.faults import printable
from backstay.config.slo import Objective
from backstay.config.values import parse_duration
from backstay.ledger import windows
from backstay.ledger.windows import Window
from backstay.records.problem import Problem
from backstay.tables.numbers import Numbers
from backstay.tables.times import Times

_SCOPES = ("tenant", "model", "version")
_CHANGES = ("target", *_SCOPES, "over_quota", "cancelled", "client_retries", "time_zone")
# With no objective named, the plain rules hold: any 429 is bad.
_PLAIN = Objective(name="completion", target=0.999)
_LATEST_S = 1e10


class Question(Struct, frozen=True, kw_only=True):
    """Each as it was typed."""

    name: str | None = None
    target: str | None = None
    tenant: str | None = None
    model: str | None = None
    version: str | None = None
    over_quota: str | None = None
    cancelled: str | None = None
    client_retries: str | None = None
    window: str | None = None
    month: str | None = None
    since: str | None = None
    until: str | None = None
    time_zone: str | None = None
    is_of_file: bool = False

    @property
    def is_of_one(self) -> bool:
        return self.is_of_file or self.name is not None or self.target is not None

    @property
    def has_window(self) -> bool:
        return any(part is not None for part in (self.window, self.month, self.since, self.until))

    def objectives(self, configured: list[Objective]) -> list[Objective]:
        chosen = [_PLAIN] if self.is_of_one else configured
        if self.name is not None:
            chosen = [objective for objective in configured if objective.name == self.name]
            if not chosen:
                known = ", ".join(objective.name for objective in configured[:20])
                raise Problem(f"there is no objective {self.name[:80]!a}; use one of: {known}")
        chosen = [objective for objective in chosen if self._is_within(objective)]
        if not chosen:
            raise Problem("no objective covers this tenant, model or version; give --target alone")
        return [self._changed(objective) for objective in chosen]

    def window_of(self, objective: Objective, now: float) -> Window:
        zone = objective.time_zone
        if self.month is not None:
            if (self.window, self.since, self.until) != (None, None, None):
                raise Problem("--month is a whole window; leave out --window, --from and --until")
            return windows.calendar("month", _day_in(self.month, zone, now), zone)
        if not self.has_window:
            return windows.current(objective, now)
        from_s = None if self.since is None else self._moment("--from", self.since, zone)
        until_s = math.inf if self.until is None else self._moment("--until", self.until, zone)
        if self.window is not None:
            length_s = _length_s(self.window)
            if from_s is None:
                from_s = max(0, (now if self.until is None else until_s) - length_s)
            elif self.until is None:
                until_s = min(from_s + length_s, _LATEST_S)
            else:
                raise Problem("give at most two of --window, --from and --until")
        elif from_s is None:
            # The objective's own window as it stood then. A calendar's ends at its last moment.
            at_s = until_s - 0.001 * bool(objective.calendar)
            from_s = 0 if self.is_of_file else windows.current(objective, at_s).from_s
        if from_s >= until_s:
            raise Problem("the window is empty; give an --until that is later than its start")
        is_rolling = self.since is None and self.until is None
        return Window("rolling" if is_rolling else "fixed", from_s, until_s, zone)

    def _is_within(self, objective: Objective) -> bool:
        pairs = ((getattr(self, key), getattr(objective, key)) for key in _SCOPES)
        return all(None in (asked, own) or asked == own for asked, own in pairs)

    def _changed(self, objective: Objective) -> Objective:
        changes = {key: own for key in _CHANGES if (own := getattr(self, key)) is not None}
        if not changes:
            return objective
        try:
            changed = Objective.model_validate(objective.model_dump() | changes)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            said = fault.get("ctx", {})
            mend = said.get("error") or f"write {said.get('expected', 'printable text')}"
            raise Problem(f"{_flag(fault['loc'][0])}: this value cannot be used; {mend}") from None
        for key, text in changed.clashes():
            if self.is_of_one:
                raise Problem(f"{_flag(key)}: {text}")
            changed = changed.model_copy(update={key: getattr(objective, key)})
        return changed

    def _moment(self, flag: str, text: str, zone: str) -> float:
        try:
            # A file may count seconds from its own start.
            if self.is_of_file and re.fullmatch(r"[0-9]{1,7}(\.[0-9]+)?", text):
                return float(text)
            at_s = Times(Numbers(".")).read(text, windows.zone_of(zone))
        except ValueError as error:
            cause = str(error).partition(";")[0]
        else:
            if 0 <= at_s < _LATEST_S:
                return at_s
            cause = "is out of range"
        mend = "write a time like 2026-11-01 or 2026-11-01T18:15:00+01:00"
        raise Problem(f"{flag}: '{printable(text[:64])}' {cause}; {mend}")


def _flag(key: object) -> str:
    return f"--{key}".replace("_", "-")


def _length_s(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise Problem(f"--window: this value cannot be used; {error}") from None


def _day_in(month: str, zone: str, now: float) -> date:
    if month in ("this", "last"):
        today = datetime.fromtimestamp(now, windows.zone_of(zone)).date()
        return today if month == "this" else today - timedelta(today.day)
    if match := re.fullmatch(r"(2[01][0-9]{2})-(0?[1-9]|1[0-2])", month):
        return date(int(match[1]), int(match[2]), 1)
    raise Problem("--month: this is not a month; write one such as 2026-11, or `this` or `last`")
