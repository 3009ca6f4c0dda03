"""What the ledger has seen: each model's peak load, and the most that each replica made."""

from collections.abc import Mapping

from msgspec import Struct
from sqlalchemy import Connection, func, select

from backstay.ledger.cost.tables import usage, work
from backstay.ledger.tables import DAY_S, MINUTE_S, QUARTER_S

WEEK_S = 7 * DAY_S
_FULL_SHARE = 0.9  # of its slots
# Older times are read in longer periods, which keeps a large fleet's rows few.
_REACH_S = {MINUTE_S: 3600, QUARTER_S: DAY_S, 3600: WEEK_S}


class Throughput(Struct, frozen=True):
    """A replica's highest means over a period."""

    tokens_per_second: float
    requests_at_once: float

    def was_full(self, slots: int) -> bool:
        return self.requests_at_once >= _FULL_SHARE * slots


def throughputs(connection: Connection, now: float) -> dict[str, Throughput]:
    found: dict[str, Throughput] = {}
    c = work.c
    for period_s, reach_s in _REACH_S.items():
        each = (
            select(c.replica, func.sum(c.output_tokens).label("made"), func.sum(c.ms).label("ms"))
            .where(c.period_s == period_s, c.from_s >= int(now - reach_s), c.part == "answers")
            .group_by(c.from_s, c.replica)
            .subquery()
        )
        best = select(each.c.replica, func.max(each.c.made), func.max(each.c.ms))
        for name, made, ms in connection.execute(best.group_by(each.c.replica)):
            other = found.get(name, Throughput(0, 0))
            found[name] = Throughput(
                max(other.tokens_per_second, round(int(made) / period_s, 2)),
                max(other.requests_at_once, int(ms) / 1000 / period_s),
            )
    return found


def peak_loads(connection: Connection, now: float, parents: Mapping[str, str]) -> dict[str, float]:
    """Output tokens a second in each model's busiest minute of the week, with its adapters'."""
    c = usage.c
    query = (
        select(c.from_s, c.model, func.sum(c.output_tokens))
        .where(c.period_s == MINUTE_S, c.from_s >= int(now - WEEK_S))
        .group_by(c.from_s, c.model)
    )
    minutes: dict[tuple[str, int], int] = {}
    for from_s, model, tokens in connection.execute(query):
        key = parents.get(model, model), from_s
        minutes[key] = minutes.get(key, 0) + int(tokens)
    peaks: dict[str, float] = {}
    for (model, _), tokens in minutes.items():
        if tokens:
            peaks[model] = max(peaks.get(model, 0), round(tokens / MINUTE_S, 2))
    return peaks
