"""Why each of a request's attempts was made, worked out from their times."""

from typing import Literal, NamedTuple

from backstay.records.request import AttemptRecord, RequestRecord
from backstay.records.verdict import Verdict

Role = Literal["first", "hedge", "failover"]
_ROUNDING_S = 1e-6


class Step(NamedTuple):
    attempt: AttemptRecord
    began_s: float  # after the request's arrival
    role: Role
    after: Verdict | None  # for a failover, how the attempt before it ended


def steps(record: RequestRecord) -> list[Step]:
    """In the order that they began. The record has them in the order that they ended."""
    found: list[Step] = []
    ended_s, last = 0.0, None
    for attempt in sorted(record.timed_attempts, key=lambda attempt: attempt.began_s or 0.0):
        began_s = attempt.began_s or 0.0
        if last is None:
            found.append(Step(attempt, began_s, "first", None))
        elif record.hedged and began_s < ended_s - _ROUNDING_S:
            found.append(Step(attempt, began_s, "hedge", None))
        else:
            found.append(Step(attempt, began_s, "failover", last))
        if last is None or attempt.verdict is not Verdict.OUTRUN:
            last = attempt.verdict
        ended_s = max(ended_s, began_s + attempt.duration_s)
    return found
