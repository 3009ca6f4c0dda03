"""Whether a request had output from a replica within a window. In doubt, the request counts."""

from backstay.records.request import FIXED_MESSAGE, AttemptRecord, RequestRecord
from backstay.records.taint import Taint
from backstay.records.verdict import Verdict

_UNSERVED = (Verdict.UNREACHABLE, Verdict.BUSY, Verdict.MISSING)


def authors(record: RequestRecord) -> set[str]:
    """The replicas whose output the caller may have been sent."""
    return {attempt.replica for attempt in _heard(record)}


def is_tainted(record: RequestRecord, taint: Taint) -> bool:
    for attempt in _heard(record):
        began_s, ended_s = record.time_s, record.ended_s
        if attempt.began_s is not None:  # older records do not time their attempts
            began_s += attempt.began_s
            ended_s = began_s + attempt.duration_s
        if (
            attempt.replica == taint.replica
            and ended_s >= taint.from_s
            and (taint.until_s is None or began_s <= taint.until_s)
        ):
            return True
    return False


def _heard(record: RequestRecord) -> list[AttemptRecord]:
    attempts = [] if record.fallback == FIXED_MESSAGE else record.timed_attempts
    finished = [place for place, each in enumerate(attempts) if each.verdict is Verdict.OK]
    if finished:
        attempts = attempts[: finished[0] + 1]
    elif record.first_token_s is None and record.status != 200:
        return []
    elif record.first_token_s is None and record.stream:
        return []  # only comments were sent
    # Each resume is one attempt. Those before the first that was resumed sent nothing.
    return [a for a in attempts[-1 - record.resumes :] if a.verdict not in _UNSERVED]
