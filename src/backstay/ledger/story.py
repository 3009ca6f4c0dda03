"""One request as people and scripts read it: its record, with each attempt by name."""

import re
from datetime import UTC, datetime

from msgspec import Struct
from sqlalchemy import Connection

from backstay.ledger import marks, requests
from backstay.records.attempts import Role, steps
from backstay.records.request import Outcome, RequestRecord
from backstay.records.verdict import Verdict

_ID = re.compile(r"[!-~]{1,128}")


class StoryAttempt(Struct):
    replica: str
    role: Role
    verdict: Verdict
    began_s: float  # after the request's arrival
    duration_s: float
    input_tokens: int
    output_tokens: int


class Story(Struct):
    """A request. `user` and `session` are pseudonyms, and null means unknown."""

    request_id: str
    arrived_s: float  # Unix time
    api: str
    stream: bool
    tenant: str
    user: str
    session: str
    model: str
    version: str
    lane: str
    status: int
    outcome: Outcome
    reason: str
    queue_s: float
    first_token_s: float | None
    token_gap_s: float | None
    duration_s: float
    input_tokens: int
    cached_tokens: int | None
    output_tokens: int
    reasoning_tokens: int | None
    is_counted: bool
    attempts: list[StoryAttempt]
    resumes: int
    hedged: bool
    unprotected: bool
    fallback: str
    provisioned: bool
    client_retry: int
    observed: list[str]
    trace_id: str  # the caller's
    drill: bool  # a staging drill sent it


def story(r: RequestRecord) -> Story:
    attempts = [
        StoryAttempt(
            a.replica, role, a.verdict, began_s, a.duration_s, a.input_tokens, a.output_tokens
        )
        for a, began_s, role, _ in steps(r)
    ]
    return Story(
        request_id=r.id,
        arrived_s=r.time_s,
        api=r.api,
        stream=r.stream,
        tenant=r.tenant,
        user=r.user,
        session=r.session,
        model=r.model,
        version=r.version,
        lane=r.lane,
        status=r.status,
        outcome=r.outcome,
        reason=r.reason,
        queue_s=r.queue_s,
        first_token_s=r.first_token_s,
        token_gap_s=r.token_gap_s,
        duration_s=r.duration_s,
        input_tokens=r.input_tokens,
        cached_tokens=r.cached_tokens,
        output_tokens=r.output_tokens,
        reasoning_tokens=r.reasoning_tokens,
        is_counted=r.is_counted,
        attempts=attempts,
        resumes=r.resumes,
        hedged=r.hedged,
        unprotected=r.unprotected,
        fallback=r.fallback,
        provisioned=r.provisioned,
        client_retry=r.client_retry,
        observed=r.observed,
        trace_id=r.traceparent[3:35],
        drill=r.drill,
    )


def find(connection: Connection, request_id: str) -> Story | str:
    """The story, or else why there is none."""
    request_id = request_id.strip()
    if not _ID.fullmatch(request_id):
        return "that is no request id; give the reply's x-request-id, which begins with req_"
    if record := requests.find(connection, request_id):
        return story(record)
    why = "a request is recorded within a second of its end"
    if kept_s := marks.read(connection, marks.REQUESTS_FROM):
        why += f", and those before {iso(kept_s)} are no longer kept"
    return f"the ledger has no request {request_id}; check the reply's x-request-id: {why}"


def iso(unix_s: float) -> str:
    try:
        when = datetime.fromtimestamp(unix_s, UTC)
    except (OverflowError, ValueError, OSError):
        return "?"
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")
