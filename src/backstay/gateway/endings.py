"""What each ending of a request means: what the caller is told, pays and is recorded as."""

from backstay.gateway.attempt import Attempt
from backstay.policy.failover import Failover
from backstay.policy.poison import CRASHES
from backstay.policy.scheduler import unavailable
from backstay.records.request import AttemptRecord, Outcome
from backstay.records.verdict import Verdict
from backstay.wire.refusal import Refusal

LEFT = 499  # nginx's status for a caller who hung up
# A caller who leaves after this long without a token was failed, whatever the status says.
_PATIENCE_S = 30

ENGINE_REASONS = {
    Verdict.REJECTED: "engine_rejected",
    Verdict.MISSING: "engine_rejected",
    Verdict.BUSY: "engine_busy",
}


def passes_through(verdict: Verdict, status: int) -> bool:
    """An engine's own refusal reaches the caller with its status and message."""
    return verdict in ENGINE_REASONS and status != 503


def broke_off(failover: Failover, attempt: Attempt | None) -> Refusal:
    """The first failure is the cause, whatever became of the attempts to mend it."""
    why = failover.transcript.unsaveable or "no replica could take it up"
    if attempt is not None and not failover.transcript.unsaveable and failover.resumes:
        why = attempt.reason.rstrip(".")
    message = f"The answer broke off on {failover.first_failure}. It was not resumed: {why}."
    return Refusal("upstream_failed", f"{message} It is incomplete; ask again.")


def failed(attempt: Attempt, verdict: Verdict, attempts: int) -> Refusal:
    where = f"replica {attempt.link.replica.name!r}"
    reason = attempt.reason.rstrip(".")
    if verdict is Verdict.REJECTED:  # too late to pass on, since a comment has begun the stream
        return Refusal("invalid_request", f"The request was refused on {where}: {reason}.")
    if verdict is Verdict.BUSY:
        message = f"There is no room on {where}: {reason}. Try again shortly."
        return Refusal("overloaded", message, retry_after_s=1)
    message = f"The request failed after {attempts} attempt(s), last on {where}: {reason}."
    return Refusal("upstream_failed", message)


def stranded(model: str, attempts: list[AttemptRecord]) -> Refusal:
    if not attempts:
        return unavailable(model)
    message = f"The request failed on replica {attempts[-1].replica!r}, and no other can serve it."
    return Refusal("upstream_failed", message)


def shed(lane: str) -> Refusal:
    message = f"The {lane!r} lane is full, and this request gave way to others. Try again shortly."
    return Refusal("overloaded", message, retry_after_s=1)


def expired(limit_s: float, *, started: bool) -> Refusal:
    mend = "Ask for fewer tokens." if started else "It was still waiting; try again shortly."
    return Refusal("timeout", f"The request passed its deadline of {limit_s:.4g} s. {mend}")


def quarantined(left_s: float) -> Refusal:
    message = (
        f"This request has brought down {CRASHES} replicas, and is refused for another "
        f"{left_s:.0f} s. Change it, or ask the operator to clear it."
    )
    return Refusal("request_quarantined", message)


def stopping() -> Refusal:
    return Refusal("unavailable", "The gateway is stopping. Ask again.", retry_after_s=1)


def why_left(silence_s: float) -> str:
    return "caller_gave_up" if silence_s >= _PATIENCE_S else "caller_left"


def outcome(status: int, reason: str) -> Outcome:
    if status == 200:
        return "good"
    if reason == "caller_left":
        return "cancelled"
    if reason == "request_quarantined":
        return "bad"
    if status == 401:
        return "unauthenticated"
    return (
        "malformed"
        if reason == "engine_rejected" or 400 <= status < 429 or status == 431
        else "bad"
    )


def tokens_used(
    attempt: Attempt | None, failover: Failover | None, status: int, estimate: int, in_flight: int
) -> tuple[int, int]:
    """Input and output. A failure that delivered nothing is free; a caller who left still pays."""
    if failover is not None and failover.first_failure:
        answer = attempt.answer if attempt else None
        if not (answer and answer.input_tokens and answer.output_tokens):
            return estimate, max(failover.sent_tokens, failover.transcript.tokens)
        earlier = min(failover.sent_tokens, answer.input_tokens) if failover.continues else 0
        return answer.input_tokens - earlier, answer.output_tokens + earlier
    if attempt is None or not (attempt.flowing or status in (200, 504, LEFT)):
        return 0, 0
    # A plain call that was cut off reports nothing, so it pays for the output it was taken to make.
    output = attempt.answer.output_tokens or attempt.tokens or in_flight - estimate
    return attempt.answer.input_tokens or estimate, output
