"""A regression case, what it asks of an answer, and the file that holds cases."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from backstay.config.faults import printable
from backstay.records.feedback import REQUEST_ID, Category
from backstay.records.problem import Problem
from backstay.tables.lines import read_lines

FORMAT = 1
MAX_CASES = 1000
MAX_CASE_BYTES = 256 * 2**10
MAX_FILE_BYTES = 32 * 2**20
MAX_TOKENS = 512
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")

Phrases = Annotated[list[Annotated[str, Meta(max_length=1000)]], Meta(max_length=32)]
_Value = TypeVar("_Value")


class Message(Struct, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    content: str


class Draft(Struct, kw_only=True, forbid_unknown_fields=True):
    """What the operator supplies, since Backstay has no prompt."""

    name: str = ""
    reason: Annotated[str, Meta(max_length=1000)]
    messages: Annotated[list[Message], Meta(max_length=64)]
    must_hold: Phrases = []
    must_not_hold: Phrases = []
    max_tokens: Annotated[int, Meta(ge=1, le=2**17)] = MAX_TOKENS


class Case(Draft, kw_only=True, forbid_unknown_fields=True):
    """It has no request id, tenant, user or time."""

    model: Annotated[str, Meta(max_length=512)] = ""  # empty for whatever a replica serves
    category: Category | None = None


class CaseFile(Struct, forbid_unknown_fields=True):
    format: int
    cases: Annotated[list[Case], Meta(max_length=MAX_CASES)]


class _Versioned(Struct):
    format: int


def decode(text: str | bytes, kind: type[_Value], source: str) -> _Value:
    """Raises Problem."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = printable(str(error)[:200])
        raise Problem(f"{source}: {cause}; docs/feedback.md gives the format") from None


def read_text(path: Path, source: str) -> str:
    lines, size = [], 0
    for _, line in read_lines(path):
        if (size := size + len(line)) > MAX_FILE_BYTES:
            raise Problem(f"{source}: this is over {MAX_FILE_BYTES // 2**20} MB; split it")
        lines.append(line)
    return "".join(lines)


def loads(text: str | bytes, source: str) -> list[Case]:
    """Raises Problem."""
    if (found := decode(text, _Versioned, source).format) != FORMAT:
        mend = "upgrade Backstay" if found > FORMAT else "export it again"
        raise Problem(f"{source} has format {found}, and this Backstay reads {FORMAT}; {mend}")
    cases = decode(text, CaseFile, source).cases
    for number, case in enumerate(cases, 1):
        check(case, f"{source}: case {number}")
    for name, count in Counter(case.name for case in cases).items():
        if count > 1:
            raise Problem(f"{source}: {count} cases are named {name}; give each its own name")
    return cases


def dumps(cases: list[Case]) -> bytes:
    """Indented, so that it can be reviewed and kept under version control."""
    return msgspec.json.format(msgspec.json.encode(CaseFile(FORMAT, cases)), indent=2)


def check(case: Case, source: str) -> None:
    """Raises a Problem for a case that could never fail, could never pass, or names a request."""
    held, barred = ([_folded(p) for p in own] for own in (case.must_hold, case.must_not_hold))
    text = msgspec.json.encode(case)
    faults = {
        "its name is not usable; write 1 to 64 letters, digits, dots, dashes or underscores": (
            not NAME.fullmatch(case.name)
        ),
        "it has no reason; say what went wrong": not case.reason.strip(),
        "it asks nothing; give it a user's message": not any(
            message.role == "user" and message.content.strip() for message in case.messages
        ),
        "it checks nothing; say what the answer must or must not hold": not (held or barred),
        "a phrase is empty; remove it": "" in (*held, *barred),
        "a phrase that the answer must hold has in it one that it must not; change either": any(
            bad in good for bad in barred for good in held
        ),
        "it holds a request id, and a case keeps no identity; take that out": bool(
            REQUEST_ID.search(text.decode())
        ),
        f"it is over {MAX_CASE_BYTES // 2**10} KB; shorten it": len(text) > MAX_CASE_BYTES,
    }
    if fault := next((fault for fault, is_so in faults.items() if is_so), None):
        raise Problem(f"{source}: {fault}")


def faults_in(case: Case, answer: str, *, is_cut: bool) -> list[str]:
    """Empty if the answer passes. `is_cut` is for one that ran into `max_tokens`."""
    text = _folded(answer)
    faults = [f"it lacks {p!r}" for p in case.must_hold if _folded(p) not in text]
    faults += [f"it holds {p!r}" for p in case.must_not_hold if _folded(p) in text]
    if not text:
        faults = ["the answer is empty"]
    # Half an answer cannot show that a phrase is absent.
    if is_cut and (faults or case.must_not_hold):
        faults.append(f"it was cut off at the case's max_tokens, {case.max_tokens}")
    return faults


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
