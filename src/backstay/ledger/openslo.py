"""Turns the targets and windows of OpenSLO v1 into objectives, and notes what is left behind."""

import contextlib
import io
import re
import warnings
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from backstay.config.faults import dotted, printable
from backstay.config.schema import Retention
from backstay.config.slo import Objective, threshold_ms_below
from backstay.records.problem import Problem
from backstay.tables.lines import file_name, read_lines

MOST_CHARACTERS = 2**20
MOST_OBJECTIVES = 1000
_DAYS = {"w": 7, "M": 30, "Q": 90, "Y": 365}
_CALENDARS = {"1d": "day", "24h": "day", "1w": "week", "7d": "week", "1M": "month"}
_CALENDARS |= {"1Q": "quarter", "3M": "quarter"}

_Note = Callable[[str], None]


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _less_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class _Calendar(_Part):
    start_time: datetime | None = None
    time_zone: str = "UTC"


class _TimeWindow(_Part):
    duration: str
    is_rolling: bool | None = None
    calendar: _Calendar | None = None


class _Metrics(_Part):
    threshold_metric: Any = None


class _Indicator(_Part):
    spec: _Metrics = _Metrics()


class _Goal(_Part):
    display_name: str = ""
    op: str = ""
    value: float | None = Field(default=None, allow_inf_nan=False, lt=1e9)
    target: str | None = None
    target_percent: str | None = None
    indicator: _Indicator | None = None
    indicator_ref: str = ""


class _Spec(_Part):
    indicator: _Indicator | None = None
    indicator_ref: str = ""
    time_window: list[_TimeWindow] = Field(default=[], max_length=1)
    budgeting_method: str = "Occurrences"
    objectives: list[_Goal] = Field(min_length=1, max_length=MOST_OBJECTIVES)
    alert_policies: Any = None


class _Metadata(_Part):
    name: str


class _Slo(_Part):
    metadata: _Metadata
    spec: _Spec


class Imported:
    def __init__(self) -> None:
        self.slos: list[dict[str, Any]] = []  # as a config would write them
        self.notes: list[str] = []

    def as_yaml(self) -> str:
        yaml, text = YAML(pure=True), io.StringIO()
        yaml.indent(sequence=4, offset=2)
        # The config would read ${NAME} from the environment.
        slos = [slo | {"name": slo["name"].replace("${", "$${")} for slo in self.slos]
        yaml.dump({"slos": slos}, text)
        return text.getvalue()


def read(path: Path, latency: str, unit: str | None) -> Imported:
    """`latency` is the kind that a threshold metric becomes, and `unit` that of its values."""
    imported = Imported()
    for number, document in enumerate(_documents(path), 1):
        where = f"{file_name(path)}: object {number}"
        kind = document.get("kind") if isinstance(document, dict) else None
        if not isinstance(kind, str):
            raise Problem(f"{where} has no `kind`; give a file of OpenSLO v1 objects")
        if document.get("apiVersion") != "openslo/v1":
            raise Problem(f"{where} is of another format; write `apiVersion: openslo/v1`")
        if kind.upper() != "SLO":
            imported.notes.append(f"object {number} ({kind[:40]}) is not carried over")
            continue
        try:
            _add(imported, _Slo.model_validate(document), latency, unit)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            cause = re.sub(r"^Value error, | or instance of \w+", "", fault["msg"])
            raise Problem(printable(f"{where}: {dotted(fault['loc'])}: {cause}")) from None
        except ValueError as error:
            raise Problem(printable(f"{where}: {error}")) from None
    imported.notes = [printable(note) for note in dict.fromkeys(imported.notes)]
    if not imported.slos:
        cause = f"{file_name(path)}: there is no objective to import; give a file with `kind: SLO`"
        raise Problem("\n".join([cause, *imported.notes[:20]]))
    return imported


def _documents(path: Path) -> Iterator[Any]:
    text = io.StringIO()
    with contextlib.closing(read_lines(path)) as lines:
        for _, line in lines:
            if text.write(line.replace("\xa0", " ")) and text.tell() > MOST_CHARACTERS:
                raise Problem(f"{file_name(path)}: this is over 1 MB; import it in parts")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = 32
    try:
        with warnings.catch_warnings(action="ignore"):
            documents = list(yaml.load_all(text.getvalue()))
    except (YAMLError, ValueError, TypeError, KeyError, OverflowError, AssertionError) as error:
        # The parser's own message quotes the text, which may hold a data source's password.
        mark = getattr(error, "problem_mark", None)
        where = file_name(path) + (f":{mark.line + 1}" if mark else "")
        mend = "check the indentation, the quotes and that no key is repeated"
        raise Problem(f"{where}: this is not valid YAML; {mend}") from None
    for document in filter(None, documents):
        yield from document if isinstance(document, list) else [document]


def _add(imported: Imported, slo: _Slo, latency: str, unit: str | None) -> None:
    spec, name = slo.spec, slo.metadata.name

    def note(text: str) -> None:
        imported.notes.append(f"{name[:80]}: {text}")

    note("its indicator is not carried over, since Backstay counts from its own ledger")
    if spec.budgeting_method.lower() != "occurrences":
        note(f"{spec.budgeting_method[:40]} is not carried over; the target is a share of requests")
    if spec.alert_policies:
        note("its alert policies are not carried over; Backstay derives alerts from the target")
    window = _window(spec.time_window[0], note) if spec.time_window else {}
    if not window:
        note("it has no time window, and gets the default of 30 days")
    for place, goal in enumerate(spec.objectives, 1):
        if (goal.target is None) == (goal.target_percent is None):
            raise ValueError(f"objective {place} needs one of target and targetPercent; give one")
        if goal.indicator or goal.indicator_ref:
            note("its parts become separate objectives, and their weights are not carried over")
        own = name
        if len(spec.objectives) > 1:
            own += "-" + (re.sub(r"\W+", "-", goal.display_name.lower()).strip("-") or str(place))
        if any(other["name"] == own for other in imported.slos):
            own += f"-{len(imported.slos) + 1}"
        entry = {"name": own, "target": goal.target or f"{goal.target_percent}%"}
        indicator = goal.indicator or spec.indicator
        is_threshold = indicator.spec.threshold_metric if indicator else goal.op
        if is_threshold and goal.value is not None:
            if goal.op not in ("lt", "lte"):
                note(f"objective {place} is left out, since only an upper bound can be a latency")
                continue
            entry |= {"kind": latency, "threshold": _threshold(goal, latency, unit, note)}
        entry |= window
        objective = Objective.model_validate(entry)
        if objective.longest_period_s > Retention().keep_totals:
            note("its window is longer than the default ledger.keep_totals; raise that")
        imported.slos.append(entry | {"target": objective.target})
        if len(imported.slos) > MOST_OBJECTIVES:
            raise ValueError(f"there are over {MOST_OBJECTIVES:,} objectives; import fewer")


def _threshold(goal: _Goal, latency: str, unit: str | None, note: _Note) -> str:
    value = goal.value or 0
    unit = unit or ("ms" if value >= 20 else "s")
    seconds = value / 1000 if unit == "ms" else value
    if seconds < 0.001:
        raise ValueError(f"the threshold {value:g}{unit} is under 1ms; check it, and --unit")
    note(f"its threshold is taken as {latency} within {value:g}{unit}; see --latency and --unit")
    if (ms := threshold_ms_below(seconds)) != round(seconds * 1000, 6):
        note(f"its threshold is rounded down to {ms}ms")
    elif goal.op == "lt":
        note(f"a time of exactly {ms}ms counts as good, where `lt` would not")
    return f"{ms}ms"


def _window(window: _TimeWindow, note: _Note) -> dict[str, str]:
    duration = window.duration
    if not (match := re.fullmatch(r"([1-9][0-9]{0,5})([mhdwMQY])", duration)):
        raise ValueError("timeWindow: this is not a duration; write one such as 28d, 4w or 1M")
    if window.is_rolling is False or (window.calendar and not window.is_rolling):
        if duration == "1m":
            note("the calendar window 1m is one minute by the specification; it is taken as 1M")
            duration = "1M"
        if period := _CALENDARS.get(duration):
            calendar = window.calendar or _Calendar()
            if calendar.start_time and not _begins(period, calendar.start_time):
                day = {"day": "", "week": " on Monday"}.get(period, " on its first day")
                note(f"its startTime is not carried over; a {period} begins at midnight{day}")
            return {"calendar": period, "time_zone": calendar.time_zone}
        note(f"there is no calendar window of {duration}, so it becomes a rolling one")
    if match[2] not in _DAYS:
        return {"window": duration}
    days = int(match[1]) * _DAYS[match[2]]
    if match[2] != "w":
        note(f"a rolling window of {duration} is taken as {days} days")
    return {"window": f"{days}d"}


def _begins(period: str, start: datetime) -> bool:
    is_first_day = {
        "week": start.weekday() == 0,
        "month": start.day == 1,
        "quarter": start.day == 1 and start.month % 3 == 1,
    }.get(period, True)
    return is_first_day and not (start.hour or start.minute or start.second)
