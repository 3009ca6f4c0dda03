"""The record that each request leaves in the journal. It holds no prompt, answer or key.

Both structs are stored by position, so a new field goes last and has a default.
"""

import struct
from random import getrandbits
from time import time_ns
from typing import Literal

from msgspec import Struct

from backstay.records.batch import Batch as Batch
from backstay.records.verdict import Verdict

Outcome = Literal["good", "bad", "cancelled", "unauthenticated", "malformed"]
FIXED_MESSAGE = "message"
# Refusals that the tenant brought on itself.
OVER_QUOTA = frozenset({"rate_limited", "tenant_concurrency", "user_concurrency", "session_turns"})
_ID = struct.Struct(">QI")


def new_request_id() -> str:
    """Ids rise with time, so the ledger's index only ever grows at its end."""
    return "req_" + _ID.pack(time_ns(), getrandbits(32)).hex()


class AttemptRecord(Struct, array_like=True, gc=False):
    """A request's only attempt, if it went well, has the request's times and tokens.

    It then leaves them out, and `RequestRecord.timed_attempts` fills them in.
    """

    replica: str
    verdict: Verdict
    began_s: float | None = None  # after the request's arrival
    duration_s: float = 0.0
    input_tokens: int = 0  # that the engine was asked to read; 0 if it refused or was not reached
    output_tokens: int = 0  # that it made, delivered or not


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
    version: str = ""  # of its last attempt's replica
    user: str = ""  # a pseudonym
    session: str = ""  # a pseudonym
    is_counted: bool = False  # whether its tokens are the engine's count, and not an estimate
    cached_tokens: int | None = None  # the part of the input; None if the engine did not say
    reasoning_tokens: int | None = None  # the part of the output
    client_retry: int = 0  # how often the caller's client says that it has tried before
    traceparent: str = ""
    provisioned: bool = False  # it was within its tenant's promised throughput
    promised: float = 0  # tokens a second, as its tenant was promised when it arrived
    promised_per_stream: float = 0
    drill: bool = False  # a drill sent it

    @property
    def ended_s(self) -> float:
        """In Unix time. A request counts in the window in which it ended."""
        return self.time_s + self.duration_s

    @property
    def token_gap_s(self) -> float | None:
        """The mean time between tokens, for a stream that finished normally."""
        if self.first_token_s is None or self.output_tokens < 2 or self.outcome != "good":
            return None
        return max(0.0, self.duration_s - self.first_token_s) / (self.output_tokens - 1)

    @property
    def timed_attempts(self) -> list[AttemptRecord]:
        if len(self.attempts) != 1 or (only := self.attempts[0]).began_s is not None:
            return self.attempts
        times = self.queue_s, self.duration_s - self.queue_s
        return [
            AttemptRecord(only.replica, only.verdict, *times, self.input_tokens, self.output_tokens)
        ]
