"""What one scenario found, for one gateway in one run."""

from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

KEEPING_UP = 0.95


@dataclass
class Measurement:
    values: dict[str, float] = field(default_factory=dict)
    """By row: microseconds of CPU, or megabytes."""
    served_share: float | None = None
    """Requests or events that arrived in the window, over those that were due."""
    load_core_share: float | None = None
    """How busy the replicas and callers were. Near 1, they were the limit."""
    errors: int = 0
    faults: list[str] = field(default_factory=list)
    """The first few reasons not to count it."""

    def fail(self, reason: str, count: int = 1) -> None:
        self.errors += count
        if len(self.faults) < 3 and reason not in self.faults:
            self.faults.append(reason)

    @property
    def behind(self) -> bool:
        return self.served_share is not None and self.served_share < KEEPING_UP

    def value(self, row: str) -> float | None:
        return None if self.errors else self.values.get(row)

    def read(
        self, rows: dict[str, psutil.Process], gauge: Callable[[psutil.Process], float]
    ) -> dict[str, float]:
        """A gauge for each row. A process that has ended would read as free, so it is a fault."""
        readings = dict.fromkeys(rows, 0.0)
        for row, root in rows.items():
            try:
                readings[row] = gauge(root)
                ended = root.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                ended = True
            if ended:
                self.fail(f"the process of {row} ended")
        return readings
