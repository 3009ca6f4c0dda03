"""Keeps each session's charged tokens, and each day's heaviest sessions so as to find them fast."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, delete, func, select

from backstay.backends.database import add_rows, insert_rows
from backstay.ledger import marks
from backstay.ledger.cost.tables import USAGE, heavy_sessions, sessions
from backstay.ledger.tables import DAY_S

KEPT = 100  # of each model's sessions on a day
THINNED_UNTIL = "cost_sessions_from_s"  # before it, only each day's heaviest are left
_OPEN_DAY = "cost_open_day_s"  # the one day whose heaviest are not stored
_NAMES_AT_ONCE = 5000

_c = sessions.c
# Tokens at their usual prices: 1 for cached, 10 for input and 50 for output.
_WEIGHT = func.sum(10 * _c.input_tokens - 9 * _c.cached_tokens + 50 * _c.output_tokens)


def longest_prompts(
    connection: Connection, day_s: int, names: Collection[str]
) -> dict[tuple[int, str, str, str], int]:
    """Only what a prompt adds to the longest is not repeated, so that adds up to the longest."""
    keys = _c.day_s, _c.session, _c.tenant, _c.model
    query = select(*keys, func.sum(_c.input_tokens - _c.repeated_tokens)).group_by(*keys)
    return {
        (day, session, tenant, model): int(tokens)
        for some in _chunks(names)
        for day, session, tenant, model, tokens in connection.execute(
            query.where(_c.day_s == day_s, _c.session.in_(some))
        )
    }


def add(connection: Connection, sums: Mapping[tuple[Any, ...], list[int]]) -> None:
    add_rows(connection, sessions, [(*key, *own) for key, own in sums.items()])
    days_s = {key[0] for key in sums}
    was_open_s, open_s = marks.read(connection, _OPEN_DAY), max(days_s)
    for day_s in (days_s | {was_open_s}) - {open_s}:
        ranked = _heaviest(connection, KEPT, _c.day_s == day_s)
        connection.execute(delete(heavy_sessions).where(heavy_sessions.c.day_s == day_s))
        insert_rows(connection, heavy_sessions, [(day_s, *row) for row in ranked])
    if open_s != was_open_s:
        marks.write(connection, {_OPEN_DAY: open_s})


def candidates(
    connection: Connection, from_s: int, until_s: int, most: int, tenant: str | None
) -> set[str]:
    """The sessions among which the window's `most` heaviest are sought."""
    if tenant is not None or most > KEPT:
        own = [] if tenant is None else [_c.tenant == tenant]
        ranked = _heaviest(connection, max(most, KEPT), *_within(from_s, until_s), *own)
        return {session for session, _, _ in ranked}
    open_s, stored_s, ranked = marks.read(connection, _OPEN_DAY), [], []
    for day_s in _days(from_s, until_s):
        if from_s <= day_s <= until_s - DAY_S and day_s != open_s:
            stored_s.append(day_s)
        else:
            edges_s = max(from_s, day_s), min(until_s, day_s + DAY_S)
            ranked += _heaviest(connection, KEPT, *_within(*edges_s))
    h = heavy_sessions.c
    stored = select(h.session, h.model, h.weight).where(h.day_s.in_(stored_s))
    weights: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for session, model, weight in (*ranked, *connection.execute(stored)):
        weights[model][session] += weight
    return {session for own in weights.values() for session, _ in own.most_common(KEPT)}


def sums_in(
    connection: Connection, names: Collection[str], from_s: int, until_s: int
) -> Iterator[tuple[Any, ...]]:
    """Session, tenant, model and `USAGE`."""
    keys = _c.session, _c.tenant, _c.model
    query = select(*keys, *(func.sum(_c[name]).cast(BigInteger) for name in USAGE)).group_by(*keys)
    for some in _chunks(names):
        own = query.where(*_within(from_s, until_s), _c.session.in_(some))
        yield from map(tuple, connection.execute(own))


def prune(connection: Connection, before_s: int) -> None:
    """A day's lighter sessions go once its requests have."""
    h = heavy_sessions.c
    connection.execute(delete(sessions).where(_c.day_s < before_s))
    connection.execute(delete(heavy_sessions).where(h.day_s < before_s))
    from_s = marks.read(connection, THINNED_UNTIL)
    until_s = marks.read(connection, marks.REQUESTS_FROM) // DAY_S * DAY_S
    until_s = min(until_s, marks.read(connection, _OPEN_DAY))
    if from_s < until_s:
        is_heavy = select(h.day_s).where(h.day_s == _c.day_s, h.session == _c.session).exists()
        old = delete(sessions).where(_c.day_s >= from_s, _c.day_s < until_s, ~is_heavy)
        if connection.execute(old).rowcount:
            marks.write(connection, {THINNED_UNTIL: until_s})


def _heaviest(
    connection: Connection, most: int, *where: ColumnElement[bool]
) -> list[tuple[str, str, int]]:
    """Session, model and weight. Models differ in price, so each is ranked by itself."""
    keys = _c.session, _c.model
    place = func.row_number().over(partition_by=_c.model, order_by=_WEIGHT.desc()).label("place")
    ranked = select(*keys, _WEIGHT.label("weight"), place).where(*where).group_by(*keys).subquery()
    rows = connection.execute(select(ranked).where(ranked.c.place <= most))
    return [(row.session, row.model, int(row.weight)) for row in rows]


def _within(from_s: int, until_s: int) -> tuple[ColumnElement[bool], ...]:
    # With the days named one by one, the key finds a session on each without a scan.
    return _c.day_s.in_(_days(from_s, until_s)), _c.from_s >= from_s, _c.from_s < until_s


def _days(from_s: int, until_s: int) -> list[int]:
    return list(range(from_s // DAY_S * DAY_S, until_s, DAY_S))


def _chunks(names: Collection[str]) -> Iterator[list[str]]:
    rest = iter(names)
    return iter(lambda: list(islice(rest, _NAMES_AT_ONCE)), [])
