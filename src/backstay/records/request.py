"""The record that each request leaves in the journal. It holds no prompt, answer or key.

Both structs are stored by position, so a new field goes last and has a default.
"""

from random import getrandbits
from typing import Literal

from msgspec import Struct

from backstay.records.verdict import Verdict

Outcome = Literal["good", "bad", "cancelled", "unauthenticated", "malformed"]
FIXED_MESSAGE = "message"


def new_request_id() -> str:
    return f"req_{getrandbits(96):024x}"


class AttemptRecord(Struct, array_like=True, gc=False):
    replica: str
    verdict: Verdict


class RequestRecord(Struct, array_like=True, gc=False):
    """`tenant`, `model` and `lane` are names that the config or an engine gave, or empty."""

    id: str
    time_s: float  # arrival, in Unix time
    api: str
    tenant: str
    model: str
    lane: str
    stream: bool
    status: int  # what the caller was sent; 499 if the caller left before any
    outcome: Outcome
    reason: str  # an error code, or empty for a good request
    queue_s: float
    first_token_s: float | None  # streams only
    duration_s: float
    input_tokens: int
    output_tokens: int
    attempts: list[AttemptRecord]
    observed: list[str]  # observe-only limits that would have acted on this request
    resumes: int = 0  # times that its stream went on in another attempt
    unprotected: bool = False  # its stream could not have been resumed, from some point on
    hedged: bool = False  # two of its attempts ran at once
    fallback: str = ""  # the model that answered in place of `model`, or FIXED_MESSAGE
