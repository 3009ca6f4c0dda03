"""The heaviest requests of a window."""

from collections.abc import Mapping
from typing import get_args

from msgspec import Struct
from sqlalchemy import Connection

from backstay.config.values import parse_duration
from backstay.ledger import marks, requests
from backstay.ledger.story import Story, story
from backstay.ledger.tables import requests as table
from backstay.records.problem import Problem
from backstay.records.pseudonym import pseudonym
from backstay.records.request import Outcome
from backstay.tables.numbers import Numbers
from backstay.tables.times import Times

MOST_REQUESTS = 1000
_WEIGHTS = {
    "tokens": table.c.input_tokens + table.c.output_tokens,
    "input": table.c.input_tokens,
    "output": table.c.output_tokens,
    "time": table.c.duration_s,
    "queue": table.c.queue_s,
    "first-token": table.c.first_token_s,
}


class Heaviest(Struct):
    """Of the requests that ended from `from_s` until before `until_s`, in Unix time."""

    by: str
    from_s: float
    until_s: float
    kept_from_s: float | None  # if retention has removed the window's earlier requests
    requests: list[Story]


def heaviest(
    connection: Connection,
    *,
    by: str,
    window: str,
    until: str | None,
    limit: int,
    filters: Mapping[str, str | None],
    now: float,
    secret: bytes = b"",
) -> Heaviest:
    """`filters` are by column. With `secret`, a user or session may go by its name.

    Raises Problem.
    """
    if by not in _WEIGHTS:
        raise Problem(f"by: write one of {', '.join(_WEIGHTS)}")
    if not 0 < limit <= MOST_REQUESTS:
        raise Problem(f"limit: write a number from 1 to {MOST_REQUESTS}")
    if filters.get("outcome") not in (None, *get_args(Outcome)):
        raise Problem(f"outcome: write one of {', '.join(get_args(Outcome))}")
    from_s, until_s = _window(window, until, now)
    query = requests.ended_in(from_s, until_s).where(_WEIGHTS[by].is_not(None))
    for column, wanted in filters.items():
        if wanted is not None:
            if not wanted.isprintable():
                raise Problem(f"{column}: write printable characters only")
            names = {wanted}
            if column in ("user", "session"):  # each tenant has its own pseudonym for a name
                tenants = query.with_only_columns(table.c.tenant).order_by(None).distinct()
                names |= {pseudonym(secret, own, wanted) for own in connection.scalars(tenants)}
            query = query.where(table.c[column].in_(names))
    query = query.order_by(_WEIGHTS[by].desc(), table.c.id.desc()).limit(limit)
    kept_s = marks.read(connection, marks.REQUESTS_FROM)
    stories = list(map(story, requests.read(connection, query)))
    return Heaviest(by, from_s, until_s, kept_s if kept_s > from_s else None, stories)


def _window(window: str, until: str | None, now: float) -> tuple[float, float]:
    try:
        length_s = parse_duration(window)
    except ValueError as error:
        raise Problem(f"window: {error}") from None
    try:
        until_s = now if until is None else Times(Numbers()).read(until)
    except (ValueError, OverflowError):
        raise Problem("until: write a time such as 2026-01-31T18:15Z, or Unix time") from None
    return max(0.0, until_s - length_s), until_s
