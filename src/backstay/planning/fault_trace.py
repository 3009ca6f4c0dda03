"""Reads a record of when nodes failed and came back."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from backstay.records.problem import Problem
from backstay.tables.lines import file_name, read_lines
from backstay.tables.numbers import Numbers
from backstay.tables.rows import read_rows

MAX_EVENTS = 200_000
_MAX_ARRAY_CHARACTERS = 2**26
_DAY_S = 86400
_MOST_DAYS = 20_000  # a larger number is a date, or in another unit
_LAYOUTS = {"events": ("node_id", "event_time", "event_type"), "faults": ("node", "start", "end")}
_STEPS = {"fault_start": 1, "fault_end": -1}
_DAYS = f"write days from the start of the trace, from 0 to {_MOST_DAYS:,}"

Stretch = tuple[float, float]


class FaultTrace(Struct, frozen=True):
    down: list[list[Stretch]]  # for each node that failed, in seconds from the start, no overlaps
    nodes: int  # with those that never failed
    faults: int
    duration_s: float
    repair_s: float = 0.0  # of all faults, added up


class TraceSummary(Struct):
    nodes: int
    nodes_failed: int
    faults: int
    duration_s: float
    faults_per_node_year: float
    node_time_lost: float  # faults times their mean repair, as studies report it
    node_time_down: float  # with a node's overlapping faults counted once, as in a replay


class _Event(NamedTuple):
    time_s: float
    step: int
    node: str
    where: str


def read_fault_trace(path: Path, nodes: int | None = None) -> FaultTrace:
    """`nodes` is how many were watched. By default, only those that the file names."""
    name, events = file_name(path), list[_Event]()
    for event in _array_events(path) if _is_array(path) else _row_events(path):
        if len(events) == MAX_EVENTS:
            raise Problem(f"{event.where}: a trace is at most {MAX_EVENTS:,} events; shorten it")
        events.append(event)
    events.sort(key=lambda event: (event.time_s, -event.step))
    if not events or events[-1].time_s <= 0:
        raise Problem(f"{name}: there is no fault that takes any time; add one")
    down = _stretches(events)
    if nodes is not None and nodes < len(down):
        raise Problem(f"--trace-nodes: {name} names {len(down)} nodes; write at least that many")
    faults = sum(event.step > 0 for event in events)
    duration_s = events[-1].time_s
    repair_s = math.fsum(event.step * (duration_s - event.time_s) for event in events)
    return FaultTrace(down, nodes or len(down), faults, duration_s, repair_s)


def summarise(trace: FaultTrace) -> TraceSummary:
    node_s = trace.nodes * trace.duration_s
    down_s = sum(until_s - from_s for own in trace.down for from_s, until_s in own)
    per_year = trace.faults / node_s * 365 * _DAY_S
    return TraceSummary(
        trace.nodes,
        len(trace.down),
        trace.faults,
        trace.duration_s,
        per_year,
        trace.repair_s / node_s,
        down_s / node_s,
    )


def _stretches(events: list[_Event]) -> list[list[Stretch]]:
    """A node is down while any of its faults is open. One that never ends lasts to the last."""
    down: defaultdict[str, list[Stretch]] = defaultdict(list)
    faults: defaultdict[str, int] = defaultdict(int)
    for time_s, step, node, where in events:
        faults[node] += step
        if faults[node] < 0:
            mend = "add its fault_start, at 0 if it began before the trace"
            raise Problem(f"{where}: this ends a fault that has not started; {mend}")
        if not faults[node]:
            down[node][-1] = down[node][-1][0], time_s
        elif faults[node] == step:
            down[node].append((time_s, events[-1].time_s))
    return list(down.values())


def _is_array(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with closing(read_lines(path)) as lines:
        first = next((line for _, line in lines if line.strip()), "")
    return "".join(first[:1000].split())[:2] in ("[", "[{", "[]")


def _array_events(path: Path) -> Iterator[_Event]:
    name, lines, size = file_name(path), [], 0
    for _, line in read_lines(path):
        if (size := size + len(line)) > _MAX_ARRAY_CHARACTERS:
            raise Problem(f"{name}: this array is too large; give JSON Lines or CSV")
        lines.append(line)
    try:
        items = json.loads("".join(lines), parse_int=float)
    except json.JSONDecodeError as error:
        cause = f"the JSON breaks at column {error.colno}"
        raise Problem(f"{name}:{error.lineno}: {cause}; mend it") from None
    except RecursionError:
        raise Problem(f"{name}: values nest too deep; give a list of events") from None
    numbers = Numbers(".")
    for number, item in enumerate(items, 1):
        where = f"{name}: event {number}"
        fields = item if isinstance(item, dict) else {}
        node, cell, kind = (fields.get(column) for column in _LAYOUTS["events"])
        if not isinstance(node, str | float) or node == "":
            raise Problem(f"{where}: there is no node_id; give each event its node's name")
        try:
            days = numbers.read(cell)
        except ValueError as error:
            raise Problem(f"{where}: event_time {error}") from None
        if not 0 <= days <= _MOST_DAYS:
            raise Problem(f"{where}: event_time is out of range; {_DAYS}")
        if (step := _STEPS.get(str(kind).strip().casefold())) is None:
            raise Problem(f"{where}: event_type is not known; write one of {', '.join(_STEPS)}")
        yield _Event(days * _DAY_S, step, str(node).strip(), where)


def _row_events(path: Path) -> Iterator[_Event]:
    """Days count from 0, and dates from the first fault."""
    name, dated = file_name(path), list[_Event]()
    with closing(read_rows(path, _LAYOUTS)) as rows:
        for row in rows:
            where, column = f"{name}:{row.line}", _LAYOUTS[row.layout][0]
            if not (node := row.text(column)):
                raise row.problem(column, "there is no value; write the node's name")
            if row.layout == "events":
                if not 0 <= (days := row.number("event_time")) <= _MOST_DAYS:
                    raise row.problem("event_time", f"this is out of range; {_DAYS}")
                yield _Event(days * _DAY_S, row.choice("event_type", _STEPS), node, where)
                continue
            dated.append(_Event(start_s := row.time_s("start"), 1, node, where))
            if row.text("end"):
                if (end_s := row.time_s("end")) < start_s:
                    raise row.problem("end", "this is before the start; mend one of them")
                dated.append(_Event(end_s, -1, node, where))
            if len(dated) > MAX_EVENTS:
                break
    first_s = min((event.time_s for event in dated), default=math.inf)
    yield from (event._replace(time_s=event.time_s - first_s) for event in dated)
