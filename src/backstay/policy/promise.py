"""One tenant's promised tokens a second, and how many slots it takes to make them."""

import math
from collections import deque

from backstay.policy.ticket import Ticket

UNMEASURED_TOKENS_PER_S = 20.0
_HEADROOM = 1.25  # a pace varies, and a slot that others have taken is gone for minutes
_PLACES_PER_SLOT = 4
_FALL_S, _MEMORY_S = 3.0, 300.0
_DOUBT_S = 10.0  # the tenant's own pace counts for half once it has held slots this long
_MOST_CHANGES = 64


class Promise:
    def __init__(self, tenant: str, now: float) -> None:
        self.tenant = tenant
        self.models: set[str] = set()  # that it covers
        self.granted = 0  # slots that it may hold in kept room
        self.held: dict[Ticket, None] = {}
        self._rates: deque[tuple[float, float]] = deque(maxlen=_MOST_CHANGES)  # since when, what
        self._stream_pace: float | None = None
        self._own_tokens = self._own_s = 0.0
        self._measured_s = now

    @property
    def tokens_per_s(self) -> float:
        return self._rates[-1][1]

    def change(self, tokens_per_s: float, now: float) -> None:
        if not self._rates or tokens_per_s != self.tokens_per_s:
            self._rates.append((now, tokens_per_s))

    def in_force(self, at_s: float) -> float:
        """Before it was made, it is taken to be what it first was."""
        earlier = (rate for since_s, rate in reversed(self._rates) if since_s <= at_s)
        return next(earlier, self._rates[0][1])

    def note_answer(self, tokens: int, held_s: float) -> None:
        self._own_tokens += tokens
        self._own_s += held_s

    def measure(self, stream_pace: float | None, now: float) -> None:
        """It believes a slower pace soon and a quicker one slowly, since load comes back."""
        passed_s, self._measured_s = now - self._measured_s, now
        left = math.exp(-passed_s / _MEMORY_S)
        self._own_tokens, self._own_s = self._own_tokens * left, self._own_s * left
        if stream_pace is not None:
            known = self._stream_pace or stream_pace
            left = math.exp(-passed_s / _FALL_S) if stream_pace < known else left
            self._stream_pace = stream_pace + (known - stream_pace) * left

    @property
    def is_measured(self) -> bool:
        return self._stream_pace is not None

    @property
    def pace(self) -> float:
        """Tokens a second from one slot. Its own prompts take slot time and yield none."""
        stream = self._stream_pace or UNMEASURED_TOKENS_PER_S
        return min(stream, (self._own_tokens + stream * _DOUBT_S) / (self._own_s + _DOUBT_S))

    @property
    def wanted(self) -> int:
        return math.ceil(self.tokens_per_s * _HEADROOM / self.pace)

    @property
    def places(self) -> int:
        """In a lane's queue, so that a burst within the promise is not refused."""
        return self.granted * _PLACES_PER_SLOT

    def holding(self) -> dict[Ticket, None]:
        """Ended tickets are dropped here, so that a release need not know of promises."""
        self.held = {t: None for t in self.held if t.replica is not None and t.is_kept}
        return self.held

    def held_slots(self) -> int:
        return sum(ticket.slots for ticket in self.holding())

    def is_owed(self) -> bool:
        """Whether what it is running makes less than was promised."""
        return self.held_slots() * self.pace < self.tokens_per_s
