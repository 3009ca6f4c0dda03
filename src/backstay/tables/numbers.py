"""Numbers as people write them. A ValueError's message follows the value in an error."""

import math
import re
import unicodedata

_PLAIN = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"([-+]?[1-9][0-9]{0,2}([., '’])[0-9]{3}(?:\2[0-9]{3})*)(?:([.,])([0-9]+))?")
_EITHER_WAY = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,])([0-9]{3})")
_OTHER = {".": ",", ",": "."}
_MAX_CHARACTERS = 64
_NOT_A_NUMBER = "is not a number; write one, or remove the row"


class Numbers:
    """One column's numbers. `1,234` has two readings, so the column's decimal mark is learned."""

    def __init__(self, decimal_mark: str | None = None) -> None:
        self._decimal_mark = decimal_mark

    def read(self, cell: object, *, whole: bool = False) -> float:
        """`whole` says that only whole numbers make sense here, which can settle a doubt."""
        if isinstance(cell, str) and len(cell) <= _MAX_CHARACTERS:
            cell = self._plain(unicodedata.normalize("NFKC", cell).strip(), whole)
        elif isinstance(cell, bool) or not isinstance(cell, int | float):
            raise ValueError(_NOT_A_NUMBER)
        try:
            value = float(cell)
        except OverflowError:
            value = math.inf
        if not math.isfinite(value):
            raise ValueError("is not a finite number; write one, or remove the row")
        if whole and not value.is_integer():
            raise ValueError("is not a whole number; write one, with no thousands separator")
        return value

    def _plain(self, text: str, whole: bool) -> str:
        if match := _EITHER_WAY.fullmatch(text):
            mark, decimals = match.groups()
            if not self._decimal_mark and whole and decimals != "000":
                self._decimal_mark = _OTHER[mark]
            if not self._decimal_mark:
                raise ValueError(
                    f"is ambiguous, since its {mark!r} may mark thousands or decimals; "
                    "save the file with no thousands separators and a point for decimals, "
                    "as comma-separated values"
                )
            return text.replace(mark, "." if mark == self._decimal_mark else "")
        if (match := _GROUPED.fullmatch(text)) and match[2] != match[3]:
            self._decimal_mark = match[3] or _OTHER.get(match[2], self._decimal_mark)
            return f"{match[1].replace(match[2], '')}.{match[4] or 0}"
        if not _PLAIN.fullmatch(plain := text.replace(",", ".")):
            raise ValueError(_NOT_A_NUMBER)
        if "." in plain:
            self._decimal_mark = "," if "," in text else "."
        return plain
