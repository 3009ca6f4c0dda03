"""When a replica may have served wrong answers, and which requests that touches."""

from msgspec import Struct

from backstay.records.canary import Identity


class Taint(Struct, frozen=True):
    """One window, in Unix time. `replica` and `from_s` name it, and the rest may be updated."""

    replica: str
    identity: Identity
    from_s: float
    until_s: float | None  # None while it still serves
    reason: str
    was_cut_short: bool = False  # it still served when the canaries stopped watching it


class TaintedRequest(Struct, gc=False):
    id: str
    tenant: str
    time_s: float  # arrival, in Unix time
    duration_s: float
    partly: bool  # the answer was resumed, so another replica may have given some or all of it


class TaintReport(Struct):
    window: Taint
    requests: list[TaintedRequest]
    is_covered: bool  # whether the journal reaches back to the window's start
    journal_from_s: float | None  # None where there is no journal
    journal_damaged: int = 0  # pieces that could not be read, which may have held more
