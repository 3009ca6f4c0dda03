"""Failovers, in bursts: those of one model that come close together are one line of the timeline.

They are read from the requests' own records, so a line says how they ended and names a request
whose story is there to be read.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Double, Row, Text, delete, select

from backstay.backends.database import insert_rows
from backstay.ledger.tables import key, table, value
from backstay.records.attempts import steps
from backstay.records.event import Event, one_line
from backstay.records.request import RequestRecord
from backstay.records.verdict import FAILURES, Verdict

QUIET_S = 5.0  # without one, which ends a burst
LONGEST_S = 60.0
_MOST_NAMED = 3

failovers = table(
    "failovers",
    key("time_s", Double),
    key("model"),
    value("until_s", Double),
    *map(value, ("requests", "resumed", "failed")),
    *(value(name, Text) for name in ("replicas", "verdicts", "request_id")),
)


class _Failover(NamedTuple):
    model: str
    time_s: float
    replica: str  # that it left
    verdict: Verdict
    record: RequestRecord


class _Burst(msgspec.Struct):
    time_s: float
    model: str
    until_s: float
    requests: int = 0
    resumed: int = 0
    failed: int = 0
    replicas: list[str] = []  # one more than are named, if there are more
    verdicts: list[str] = []
    request_id: str = ""  # of its first resumed stream, or else of its first request

    def takes(self, time_s: float) -> bool:
        is_near = self.time_s - QUIET_S <= time_s <= self.until_s + QUIET_S
        return is_near and max(self.until_s, time_s) - min(self.time_s, time_s) <= LONGEST_S

    def add(self, failover: _Failover) -> None:
        record = failover.record
        if not self.requests or (record.resumes and not self.resumed):
            self.request_id = record.id
        self.time_s = min(self.time_s, failover.time_s)
        self.until_s = max(self.until_s, failover.time_s)
        self.requests += 1
        self.resumed += record.resumes > 0
        self.failed += record.outcome == "bad"
        self.replicas = sorted({*self.replicas, failover.replica})[: _MOST_NAMED + 1]
        self.verdicts = sorted({*self.verdicts, failover.verdict.value})


def add(connection: Connection, records: list[RequestRecord]) -> None:
    found = [first for r in records if len(r.attempts) > 1 and (first := next(_of(r), None))]
    found.sort(key=attrgetter("model", "time_s"))
    for model, own in groupby(found, attrgetter("model")):
        _add_to_bursts(connection, model, list(own))


def recent(connection: Connection, from_s: float, limit: int) -> list[Event]:
    query = select(failovers).where(failovers.c.time_s >= from_s)
    query = query.order_by(failovers.c.time_s.desc()).limit(limit)
    return [_event(_burst(row)) for row in connection.execute(query)]


def _of(record: RequestRecord) -> Iterator[_Failover]:
    left = ""
    for step in steps(record):
        if step.after is not None:
            yield _Failover(record.model, record.time_s + step.began_s, left, step.after, record)
        if not left or step.attempt.verdict is not Verdict.OUTRUN:
            left = step.attempt.replica


def _add_to_bursts(connection: Connection, model: str, ordered: list[_Failover]) -> None:
    near = (
        failovers.c.model == model,
        failovers.c.time_s.between(ordered[0].time_s - LONGEST_S, ordered[-1].time_s + QUIET_S),
    )
    bursts = list(map(_burst, connection.execute(select(failovers).where(*near))))
    for failover in ordered:
        burst = next((burst for burst in reversed(bursts) if burst.takes(failover.time_s)), None)
        if burst is None:
            bursts.append(burst := _Burst(failover.time_s, model, failover.time_s))
        burst.add(failover)
    connection.execute(delete(failovers).where(*near))
    insert_rows(connection, failovers, list(map(_row, bursts)))


def _row(burst: _Burst) -> tuple[object, ...]:
    fields = msgspec.structs.astuple(burst)
    return tuple(msgspec.json.encode(f).decode() if isinstance(f, list) else f for f in fields)


def _burst(row: Row[*tuple[Any, ...]]) -> _Burst:
    fields = row._asdict()
    for name in ("replicas", "verdicts"):
        fields[name] = msgspec.json.decode(fields[name])
    return _Burst(**fields)


def _event(burst: _Burst) -> Event:
    is_one_replica = len(burst.replicas) == 1
    names = ", ".join(map(repr, burst.replicas[:_MOST_NAMED]))
    names += " and others" * (len(burst.replicas) > _MOST_NAMED)
    left = f"replica{'s' * (not is_one_replica)} {names} ({', '.join(burst.verdicts)})"
    if burst.requests == 1:
        what = "a stream was resumed" if burst.resumed else "a request was tried again"
        text = f"{what} after it left {left}{', and still failed' * burst.failed}"
    else:
        text = (
            f"{burst.requests:,} requests failed over from {left}: {burst.resumed:,} resumed "
            f"mid-stream, {f'{burst.failed:,} still failed' if burst.failed else 'none failed'}"
        )
    return Event(
        burst.time_s,
        "failover",
        one_line(burst.replicas[0] if is_one_replica else burst.model),
        one_line(text),
        "warning" if burst.failed or FAILURES.intersection(burst.verdicts) else "info",
        burst.request_id,
    )
