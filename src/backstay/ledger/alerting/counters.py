"""Each objective's good and bad events as counters, which only rise while a process lives."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from backstay.config.slo import Objective
from backstay.ledger.objectives import Events, count
from backstay.ledger.tables import DAY_S

METRIC = "backstay_slo_events"


@dataclass
class _Counter:
    from_s: float
    seen: Events  # in the ledger since `from_s`, at the last reading
    good: int = 0
    bad: int = 0


class Counters:
    """They add up differences. The ledger's own sums fall with retention, and Prometheus would
    take that for a reset and then a surge."""

    def __init__(self, started_s: float) -> None:
        self._started_s = started_s
        self._counters: dict[Objective, _Counter] = {}
        self._reading = threading.Lock()

    def read(
        self, connection: Connection, objectives: Sequence[Objective], now: float
    ) -> list[tuple[str, int, int]]:
        """Each objective's name, good events and bad events."""
        with self._reading:
            since_s = now if self._counters else self._started_s  # a reload's begin at zero
            self._counters = {
                o: self._counters.get(o) or _Counter(*_begin(connection, o, since_s, since_s))
                for o in objectives
            }
            for objective, counter in self._counters.items():
                events = count(connection, objective, counter.from_s, math.inf)
                counter.good += max(0, events.good - counter.seen.good)
                counter.bad += max(0, events.bad - counter.seen.bad)
                counter.seen = events
                if now - counter.from_s > 2 * DAY_S:
                    counter.from_s, counter.seen = _begin(connection, objective, now, math.inf)
            return [(o.name, c.good, c.bad) for o, c in self._counters.items()]


def _begin(
    connection: Connection, objective: Objective, at_s: float, until_s: float
) -> tuple[float, Events]:
    """Whole days are the quickest to read, and the hour leaves room for late records."""
    from_s = (at_s - 3600) // DAY_S * DAY_S
    return from_s, count(connection, objective, from_s, until_s)
