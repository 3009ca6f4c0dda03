"""The quarantine in which callers' reports wait. Nothing that serves a request reads it."""

from collections.abc import Sequence
from typing import Literal

from sqlalchemy import ColumnElement, Connection, Double, Text, delete, func, select, update

from backstay.backends.database import insert_rows
from backstay.backends.erasure import erase, zero_freed_pages
from backstay.ledger.tables import key, table, value
from backstay.ledger.totals import Scope
from backstay.records.feedback import KEPT_S, REQUEST_ID, Category, Report, State
from backstay.records.problem import Problem
from backstay.records.pseudonym import pseudonym
from backstay.records.request import RequestRecord

# One row for each `Report`. One that is settled stays, so that a repeat still counts once.
reports = table(
    "reports",
    key("request_id"),
    *(value(name, Text) for name in ("tenant", "user", "model", "version", "category", "state")),
    *(value(name, Double) for name in ("ended_s", "reported_s")),
)
_c = reports.c


class NotThere(Problem):
    """No report or case goes by that name."""


def submit(
    connection: Connection,
    request: RequestRecord,
    category: Category,
    *,
    sender: str = "",
    most: int,
    now: float,
) -> Literal["taken", "repeat", "full"]:
    """`sender` is a pseudonym, and stands in where the request named no user."""
    zero_freed_pages(connection)
    own, same = _c.tenant == request.tenant, _c.request_id == request.id
    if connection.scalar(select(_c.state).where(same, _is_live(now))):
        waiting = update(reports).where(same, _c.state == "waiting")
        connection.execute(waiting.values(category=category))
        return "repeat"
    if _count(connection, own, _c.state == "waiting", _is_live(now)) >= most:
        return "full"
    connection.execute(delete(reports).where(same))
    if (excess := _count(connection, own) + 1 - most) > 0:
        spent = select(_c.request_id).where(own, (_c.state != "waiting") | ~_is_live(now))
        oldest = spent.order_by(_c.reported_s).limit(excess)
        erase(connection, reports, _c.request_id.in_(connection.scalars(oldest).all()))
    who = request.tenant, request.user or sender, request.model, request.version
    insert_rows(
        connection, reports, [(request.id, *who, category, "waiting", request.ended_s, now)]
    )
    return "taken"


def read(
    connection: Connection, scope: Scope, now: float, state: State | None = None
) -> list[Report]:
    """The newest first. None that has expired, even if nothing has erased it yet."""
    query = select(reports).where(_is_live(now)).order_by(_c.reported_s.desc(), _c.request_id)
    for name, own in (scope._asdict() | {"state": state}).items():
        if own is not None:
            query = query.where(_c[name] == _printable(name, own))
    return [Report(*row) for row in connection.execute(query)]


def find(connection: Connection, request_id: str, now: float) -> Report:
    """Raises NotThere."""
    query = select(reports).where(_c.request_id == request_id, _is_live(now))
    if REQUEST_ID.fullmatch(request_id) and (row := connection.execute(query).first()):
        return Report(*row)
    raise NotThere(f"there is no report on {request_id[:64]!a}; `backstay feedback` lists them")


def settle(connection: Connection, request_ids: Sequence[str], state: State, now: float) -> None:
    """Raises NotThere."""
    zero_freed_pages(connection)
    for request_id in request_ids:
        find(connection, request_id, now)
        connection.execute(update(reports).where(_c.request_id == request_id).values(state=state))


def forget(connection: Connection, secret: bytes, tenant: str, user: str) -> int:
    """`user` is the name that callers send, or its pseudonym. Then call `empty_log`."""
    if not user:
        raise Problem("the user's name is empty; give it as callers send it")
    names = [pseudonym(secret, tenant, user), *([user] if user.isalnum() else [])]
    theirs = (_c.tenant == _printable("tenant", tenant)) & _c.user.in_(names)
    return erase(connection, reports, theirs)


def expire(connection: Connection, now: float) -> int:
    """If it erased any, call `empty_log`."""
    return erase(connection, reports, ~_is_live(now))


def full_tenants(connection: Connection, most: int, now: float) -> list[str]:
    waiting = select(_c.tenant).where(_c.state == "waiting", _is_live(now)).group_by(_c.tenant)
    return sorted(connection.scalars(waiting.having(func.count() >= most)))


def _is_live(now: float) -> ColumnElement[bool]:
    return _c.reported_s > now - KEPT_S


def _count(connection: Connection, *which: ColumnElement[bool]) -> int:
    return connection.scalar(select(func.count()).select_from(reports).where(*which)) or 0


def _printable(what: str, name: str) -> str:
    if not name.isprintable():
        raise Problem(f"no {what} is named {name[:64]!a}; write printable characters")
    return name
