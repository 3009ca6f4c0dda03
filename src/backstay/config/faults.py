"""What is wrong with a config, where, and how that is told."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from backstay.records.problem import Problem

MAX_SHOWN = 20

Place = tuple[str | int, ...]  # the keys and list positions that lead to a value


class Fault(NamedTuple):
    place: Place
    text: str  # "cause; mend". It never quotes a value that could be a key or a token
    line: int | None = None  # where the place's own line is not the one to show


@dataclass
class Origins:
    """The line or the flag that each value came from."""

    file: str | None = None
    lines: dict[Place, int] = field(default_factory=dict)
    flags: dict[Place, str] = field(default_factory=dict)

    def of(self, place: Place) -> int | str:
        for length in range(len(place), -1, -1):
            if found := self.flags.get(place[:length]) or self.lines.get(place[:length]):
                return found
        return 1

    def mention(self, place: Place) -> str:
        origin = self.of(place)
        return origin if isinstance(origin, str) else f"line {origin}"

    def tell(self, fault: Fault) -> str:
        origin = fault.line or self.of(fault.place)
        if isinstance(origin, str):
            parts = [origin]
        else:
            parts = [f"{self.file}:{origin}" if self.file else "", dotted(fault.place)]
        return printable(": ".join(part for part in [*parts, fault.text] if part))

    def problem(self, faults: Iterable[Fault]) -> Problem:
        """One line for each fault: the flags' first, then the file's from top to bottom."""

        def line(fault: Fault) -> int:
            origin = fault.line or self.of(fault.place)
            return origin if isinstance(origin, int) else 0

        ordered = sorted(dict.fromkeys(faults), key=line)
        told = [self.tell(fault) for fault in ordered[:MAX_SHOWN]]
        if len(ordered) > MAX_SHOWN:
            told.append(f"and {len(ordered) - MAX_SHOWN} more; mend these and check again")
        return Problem("\n".join(told))


def dotted(place: Place) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in place)
    return "".join(steps).removeprefix(".")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
