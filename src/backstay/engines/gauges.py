"""Pick a few series out of Prometheus text, and add up the readings of an engine's ranks."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from backstay.engines.replies import reading

_MAX_SERIES = 4096
_SERIES = re.compile(rb'(\{(?:[^"}\n]++|"(?:[^"\\\n]++|\\.)*+")*+\})?[ \t]+(\S+)')
_LABEL = re.compile(rb'(\w++)="((?:[^"\\]++|\\.)*+)"')


class Series(NamedTuple):
    labels: bytes
    value: float | None

    def label(self, name: bytes) -> bytes:
        """Empty if absent, as in Prometheus."""
        return next((found[2] for found in _LABEL.finditer(self.labels) if found[1] == name), b"")


def series(text: bytes, name: bytes) -> list[Series]:
    """Every series of one metric. It searches, because nearly all of a page is histograms."""
    found: list[Series] = []
    at = text.find(name)
    while at >= 0 and len(found) < _MAX_SERIES:
        end = at + len(name)
        if (at == 0 or text[at - 1] == ord("\n")) and (match := _SERIES.match(text, end)):
            found.append(Series(match[1] or b"", number(match[2])))
        at = text.find(name, end)
    return found


def values(text: bytes, name: bytes) -> list[float | None]:
    return [one.value for one in series(text, name)]


def number(text: bytes) -> float | None:
    try:
        return reading(float(text))
    except ValueError:
        return None


def total(readings: Iterable[float | None]) -> int | None:
    known = _all_known(readings)
    return round(sum(known)) if known else None


def mean_share(readings: Iterable[float | None]) -> float | None:
    known = _all_known(readings)
    return min(1.0, sum(known) / len(known)) if known else None


def _all_known(readings: Iterable[float | None]) -> list[float]:
    """Empty if any is unknown, since a sum that leaves out a rank would look like less load."""
    every = list(readings)
    known = [value for value in every if value is not None]
    return known if len(known) == len(every) else []
