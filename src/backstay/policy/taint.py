"""Whether a request had output from a replica within a window.

A record does not time its attempts, so in doubt the request counts.
"""

from backstay.records.request import FIXED_MESSAGE, RequestRecord
from backstay.records.taint import Taint
from backstay.records.verdict import Verdict

_UNSERVED = (Verdict.UNREACHABLE, Verdict.BUSY, Verdict.MISSING)


def authors(record: RequestRecord) -> set[str]:
    """The replicas whose output the caller may have been sent."""
    attempts = [] if record.fallback == FIXED_MESSAGE else record.attempts
    finished = [place for place, each in enumerate(attempts) if each.verdict is Verdict.OK]
    if finished:
        attempts = attempts[: finished[0] + 1]
    elif record.first_token_s is None and record.status != 200:
        return set()
    elif record.first_token_s is None and record.stream:
        return set()  # only comments were sent
    # Each resume is one attempt. Those before the first that was resumed sent nothing.
    return {a.replica for a in attempts[-1 - record.resumes :] if a.verdict not in _UNSERVED}


def is_tainted(record: RequestRecord, taint: Taint) -> bool:
    # `queue_s` also counts the waits between attempts.
    began_s = record.time_s + (record.queue_s if len(record.attempts) == 1 else 0)
    return (
        record.time_s + record.duration_s >= taint.from_s
        and (taint.until_s is None or began_s <= taint.until_s)
        and taint.replica in authors(record)
    )
