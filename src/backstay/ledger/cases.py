"""The regression cases that operators have written. They stay until one is removed."""

import re
from collections.abc import Sequence
from hashlib import sha256

import msgspec
from sqlalchemy import Connection, Text, func, select

from backstay.backends.database import insert_rows
from backstay.backends.erasure import erase, zero_freed_pages
from backstay.ledger import case_format, feedback
from backstay.ledger.case_format import MAX_CASES, Case, Draft
from backstay.ledger.tables import key, table, value
from backstay.records.feedback import Report
from backstay.records.problem import Problem

MAX_STORED_CHARACTERS = 6 * 2**20  # so that an export can always be read back

# Each row is a file of one case, so that it carries its format's version.
cases = table("cases", key("name"), value("json", Text))


def read(connection: Connection) -> list[Case]:
    rows = connection.execute(select(cases).order_by(cases.c.name))
    return [case for name, text in rows for case in case_format.loads(text, f"the case {name}")]


def write_from(connection: Connection, request_id: str, draft: Draft, now: float) -> Case:
    """Only the report's model and category carry over. Raises Problem."""
    report = feedback.find(connection, request_id, now)
    case = Case(**msgspec.structs.asdict(draft), model=report.model, category=report.category)
    _refuse_identity(draft, report)
    digest = sha256(msgspec.json.encode(case)).hexdigest()
    case.name = case.name or f"{report.category}-{digest[:8]}"
    case_format.check(case, "the case")
    add(connection, [case])
    feedback.settle(connection, [request_id], "case_written", now)
    return case


def add(connection: Connection, new: Sequence[Case], *, replace: bool = False) -> int:
    """How many were not there already. Raises Problem."""
    stored = {case.name: case for case in read(connection)}
    changed = [case for case in new if stored.get(case.name) != case]
    if taken := [case.name for case in changed if case.name in stored]:
        if not replace:
            raise Problem(
                f"a different case is named {taken[0]} already; rename this one, or replace or "
                "remove that one"
            )
        remove(connection, taken)
    zero_freed_pages(connection)
    files = (case_format.CaseFile(case_format.FORMAT, [case]) for case in changed)
    insert_rows(
        connection, cases, [(f.cases[0].name, msgspec.json.encode(f).decode()) for f in files]
    )
    count, size = connection.execute(
        select(func.count(), func.sum(func.length(cases.c.json)))
    ).one()
    if count > MAX_CASES or (size or 0) > MAX_STORED_CHARACTERS:
        raise Problem(
            f"the ledger keeps up to {MAX_CASES:,} cases, of {MAX_STORED_CHARACTERS:,} characters "
            "in all; export some, and remove them"
        )
    return len(changed)


def remove(connection: Connection, names: Sequence[str]) -> int:
    """Raises NotThere."""
    stored = set(connection.scalars(select(cases.c.name)))
    for name in names:
        if name not in stored:
            message = f"there is no case {name[:64]!a}; `backstay feedback cases` lists them"
            raise feedback.NotThere(message)
    return erase(connection, cases, cases.c.name.in_(set(names)))


def _refuse_identity(draft: Draft, report: Report) -> None:
    # A tenant's name may be an everyday word, which a prompt must be free to use.
    is_telling = len(report.tenant) > 2 and report.tenant != "default"
    tenant = rf"(?<![^\W_]){re.escape(report.tenant)}(?![^\W_])"
    if is_telling and re.search(tenant, f"{draft.name} {draft.reason}", re.IGNORECASE):
        raise Problem("the case's name or reason names the tenant; a case keeps no identity")
    if report.user and report.user.encode() in msgspec.json.encode(draft):
        raise Problem("the case holds the user's pseudonym; a case keeps no identity")
