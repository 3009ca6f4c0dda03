"""Read a CSV or JSON Lines file, one row at a time, as whichever known layout its columns fit."""

import csv
import json
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from backstay.records.problem import Problem
from backstay.tables.lines import MAX_LINE_CHARACTERS, file_name, read_lines
from backstay.tables.numbers import Numbers
from backstay.tables.times import Times

MAX_LINES_ABOVE_HEADER = 50
MAX_COLUMNS = 16384  # a spreadsheet's own limit

Layouts = Mapping[str, Sequence[str]]  # each layout's name, with the columns that it needs
_Lines = Iterator[tuple[int, str]]
_T = TypeVar("_T")

_DELIMITERS = ",;\t|"
_REMARKS = ("#", "//", "```")


@dataclass
class _Table:
    file: str
    layout: str
    columns: Sequence[str]
    decimal_mark: str | None
    numbers: dict[str, Numbers] = field(init=False)
    times: dict[str, Times] = field(init=False)

    def __post_init__(self) -> None:
        self.numbers = {column: Numbers(self.decimal_mark) for column in self.columns}
        self.times = {column: Times(numbers) for column, numbers in self.numbers.items()}


class Row:
    """One record. Each reader takes a column of its layout, and raises a Problem on a bad cell."""

    def __init__(self, table: _Table, line: int, cells: dict[str, object]) -> None:
        self.layout = table.layout
        self.line = line
        self._table = table
        self._cells = cells

    def number(self, column: str) -> float:
        return self._read(column, self._table.numbers[column].read)

    def integer(self, column: str) -> int:
        numbers = self._table.numbers[column]
        return int(self._read(column, lambda cell: numbers.read(cell, whole=True)))

    def integers(self, column: str) -> tuple[int, ...]:
        return self._read(column, _integers)

    def time_s(self, column: str, zone: tzinfo = UTC, *, from_zero: bool = False) -> float:
        times = self._table.times[column]
        return self._read(column, lambda cell: times.read(cell, zone, from_zero=from_zero))

    def check_time(self, column: str) -> None:
        self._read(column, self._table.times[column].check)

    def text(self, column: str) -> str:
        """Empty if the cell is."""
        cell = self._cells.get(column)
        return "" if cell is None else _scalar(cell).strip()

    def choice(self, column: str, choices: Mapping[str, _T]) -> _T:
        """`choices` has each spelling, in lower case."""

        def chosen(cell: object) -> _T:
            if (word := _scalar(cell).strip().casefold()) not in choices:
                raise ValueError(f"is not known; write one of {', '.join(choices)}")
            return choices[word]

        return self._read(column, chosen)

    def problem(self, column: str, text: str) -> Problem:
        return Problem(f"{self._table.file}:{self.line}: {column}: {text}")

    def _read(self, column: str, parse: Callable[[object], _T]) -> _T:
        cell = self._cells.get(column)
        if cell is None or cell == "":
            raise self.problem(column, "there is no value; write one, or remove the row")
        try:
            return parse(cell)
        except ValueError as error:
            raise self.problem(column, f"{_quoted(cell)} {error}") from None


def read_rows(path: Path, layouts: Layouts) -> Generator[Row, None, None]:
    """The rows below the header. Names match whatever their case, spaces and underscores."""
    file = file_name(path)
    with closing(read_lines(path)) as lines:
        names: list[str] = []
        for number, line in islice(lines, MAX_LINES_ABOVE_HEADER + 1):
            if re.match(r"\s*(\{|\[\s*(\{|$))", line):
                yield from _json_rows(file, chain([(number, line)], lines), layouts)
                return
            for delimiter in _DELIMITERS:
                cells = _header_cells(line, delimiter)
                if layout := _fitting(cells, layouts):
                    mark = "." if delimiter == "," else None
                    table = _Table(file, layout, layouts[layout], mark)
                    yield from _csv_rows(table, number, cells, delimiter, lines)
                    return
                names = max(names, cells, key=lambda found: _likeness(found, layouts))
    raise _no_layout(file, names, layouts)


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _header_cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells] if len(cells) <= MAX_COLUMNS else []


def _fitting(names: Sequence[str], layouts: Layouts) -> str | None:
    present = set(map(_folded, names))
    fits = (name for name, columns in layouts.items() if present >= set(map(_folded, columns)))
    return next(fits, None)


def _likeness(names: Sequence[str], layouts: Layouts) -> tuple[int, int]:
    wanted = {_folded(column) for columns in layouts.values() for column in columns}
    present = set(map(_folded, names)) - {""}
    return len(present & wanted), len(present)


def _no_layout(where: str, names: Sequence[str], layouts: Layouts) -> Problem:
    wanted = " or ".join(f"{', '.join(columns)} ({name})" for name, columns in layouts.items())
    cause = "there is no header or record"
    if names:
        cause = f"a needed column is missing from {', '.join(map(_quoted, names[:10]))}"
    return Problem(f"{where}: {cause}; give a file with the columns {wanted}")


def _positions(table: _Table, number: int, names: Sequence[str]) -> dict[str, int]:
    wanted = {_folded(column): column for column in table.columns}
    positions: dict[str, int] = {}
    for position, name in enumerate(names):
        column = wanted.get(_folded(name))
        if column and positions.setdefault(column, position) != position:
            raise Problem(f"{table.file}:{number}: {column}: two columns have this name; keep one")
    return positions


def _csv_rows(
    table: _Table, header_line: int, header: list[str], delimiter: str, lines: _Lines
) -> Iterator[Row]:
    positions = _positions(table, header_line, header)
    width = max(i for i, name in enumerate(header, 1) if name)
    start = size = 0  # of the record being read, which may span lines inside quotes

    def feed() -> Iterator[str]:
        nonlocal start, size
        for number, line in lines:
            if not size and line.startswith("```"):
                continue
            start, size = start if size else number, size + len(line)
            if size > MAX_LINE_CHARACTERS:
                break
            yield line
        if size:
            raise csv.Error

    try:
        for record in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True):
            size = 0
            cells = [cell.strip() for cell in record]
            if not any(cells) or cells == header:
                continue  # an empty row, or the header again where files were joined
            if any(cells[len(header) :]) or len(cells) < width:
                raise Problem(
                    f"{table.file}:{start}: this row has {len(cells)} cells and the header has "
                    f"{width}; give it one for each column, and quote any that holds {delimiter!r}"
                )
            yield Row(table, start, {column: cells[i] for column, i in positions.items()})
    except csv.Error:
        cause = f"a quote is never closed, or a cell is over {csv.field_size_limit():,} characters"
        raise Problem(f"{table.file}:{start}: {cause}; mend the row") from None


def _json_rows(file: str, lines: _Lines, layouts: Layouts) -> Iterator[Row]:
    table = None
    names: list[str] = []
    positions: dict[str, int] = {}
    for number, line in lines:
        text = line.strip()
        if not text or text.startswith(_REMARKS):
            continue
        pairs = _json_object(text.removesuffix(","), f"{file}:{number}")
        if (keys := [key for key, _ in pairs]) != names or not table:
            names = keys
            if not table:
                if not (layout := _fitting(names, layouts)):
                    raise _no_layout(f"{file}:{number}", names, layouts)
                table = _Table(file, layout, layouts[layout], ".")
            positions = _positions(table, number, names)
        yield Row(table, number, {column: pairs[i][1] for column, i in positions.items()})


def _json_object(text: str, where: str) -> tuple[tuple[str, object], ...]:
    """The object as pairs, in which a repeated key can still be seen."""
    mend = "write one whole JSON object on each line"
    if text.startswith("["):
        raise Problem(f"{where}: this is a JSON array; {mend}, as `jq -c '.[]' FILE` does")
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise Problem(f"{where}: the JSON breaks at column {error.colno}; {mend}") from None
    except (ValueError, RecursionError):
        raise Problem(f"{where}: a number is too long or values nest too deep; {mend}") from None
    if not isinstance(pairs, tuple):
        raise Problem(f"{where}: this is not an object; {mend}")
    return pairs


def _integers(cell: object) -> tuple[int, ...]:
    """A JSON list, or a CSV cell such as `[1, 2]` or `1 2`. Large integers stay exact."""
    items = re.findall(r"[^\s,;]+", cell.strip("[]")) if isinstance(cell, str) else cell
    if not isinstance(items, list):
        raise ValueError("is not a list; write one such as [0, 1, 2]")
    matches = [re.fullmatch(r"(-?[0-9]{1,80})(\.0+)?", _scalar(item)) for item in items]
    if not all(matches):
        raise ValueError("is not a list of whole numbers; write one such as [0, 1, 2]")
    return tuple(int(match[1]) for match in matches if match)


def _scalar(cell: object) -> str:
    return "[...]" if isinstance(cell, list | tuple) else str(cell)


def _quoted(cell: object) -> str:
    text = _scalar(cell)
    return repr(text if len(text) <= 40 else text[:40] + "...")
