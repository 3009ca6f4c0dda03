"""Write CSV in which a spreadsheet takes users' text as text, and numbers as numbers."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import chain

Cell = str | bool | int | float | Decimal | Fraction | None

# Quoting does not stop a formula; an apostrophe does. A spreadsheet set to another separator
# also starts a cell after a semicolon, a tab or a line break, and some take full-width signs.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[^\S\t\r\n]*"*[-=+@\uff0d\uff1d\uff0b\uff20])""")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    """The whole file, with RFC 4180's line ends: write it as UTF-8, with `newline=""`.

    Pass numbers as numbers, since the text "-1" gets an apostrophe. None is an empty cell.
    """
    text = io.StringIO(newline="")
    csv.writer(text).writerows(map(_written, row) for row in chain([header], rows))
    return text.getvalue()


def _written(cell: Cell) -> str:
    match cell:
        case None:
            return ""
        case str():
            text = _FORMULA.sub("'", _UNPRINTABLE.sub("\ufffd", cell))
            return f"'{text}" if text.startswith(("\t", "\r", "\n")) else text
        case bool():
            return "true" if cell else "false"
        case int():
            return str(cell)
        case Decimal():
            return f"{cell:f}" if cell.is_finite() else ""
        case _:
            return repr(float(cell)) if math.isfinite(cell) else ""
