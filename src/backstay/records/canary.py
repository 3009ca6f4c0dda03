"""What a canary was sent to, what came back, and what is made of it."""

from typing import Literal

from msgspec import Struct

CanaryState = Literal["unknown", "good", "suspect", "wrong"]


class Identity(Struct, frozen=True):
    """Replicas that share one should answer alike. What an engine does not report is empty."""

    engine: str
    model: str
    version: str = ""  # as configured
    weights: str = ""
    precision: str = ""
    engine_version: str = ""
    chat_template: str = ""  # a digest


class Step(Struct, frozen=True):
    token: str
    logprob: float | None  # None where the engine's was null or not finite
    rivals: dict[str, float] = {}  # the likeliest tokens at this place


class Sample(Struct, frozen=True):
    """One answer to the canary."""

    identity: Identity
    run: str  # changes when the engine restarts
    steps: tuple[Step, ...]
    idle: bool  # nothing else was seen to run beside it
    sent_s: float


class Window(Struct, frozen=True):
    """When a replica may have served wrong answers."""

    from_s: float
    until_s: float | None = None  # None while it still serves


class CanaryStatus(Struct):
    state: CanaryState
    reason: str  # why it is not good
    identity: Identity | None
    answered: int
    unanswered: int
    quarantines: int
    difference: float | None  # of its last answer, in logprob
    last_good_s: float | None  # Unix time
    served_wrong: Window | None  # the latest, in Unix time
    odd_answers: int = 0  # sampled live answers that repeated themselves or had null logprobs
    prompted: int = 0  # canaries that those brought forward
    idle_checks: int = 0  # times that it was given no requests, so that a canary could run alone
    sent: int = 0
    alone_s: float = 0.0  # the time that they took while it had no request
    shared_s: float = 0.0  # and beside requests
