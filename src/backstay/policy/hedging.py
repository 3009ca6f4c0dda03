"""When a first token is late enough to ask a second replica too, and how often that may be."""

import math
from collections import deque

from backstay.config.schema import Hedging
from backstay.policy.ticket import Ticket

# A plain call shows only its end. With no small bound on its length, a late one is most likely a
# long one, and racing it would favour short answers.
MOST_PLAIN_TOKENS = 256
LEAST_LATE_S = 0.1  # less than this is the jitter of any machine
LEAST_WAITS = 50

_MOST_WAITS = 500
_MOST_SIZES = 512
_SMALLEST_BITS = 8  # prompts under 256 tokens are read alike
_LARGER_TRIED = 3
_SAVED_REQUESTS = 200  # so that a long calm cannot fund a storm

# The model, the API and the output waited for; then the prompt's length. Lengths are in bits.
Size = tuple[tuple[str, str, int], int]


def size_of(model: str, api: str, prompt_tokens: int, awaited_tokens: int) -> Size:
    kind = model, api, awaited_tokens.bit_length()
    return kind, max(_SMALLEST_BITS, prompt_tokens.bit_length())


class _Waits:
    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=_MOST_WAITS)
        self.ordered: list[float] = []  # as of a few waits ago
        self.unsorted = 0


class HedgePolicy:
    def __init__(self) -> None:
        self._waits: dict[Size, _Waits] = {}
        self._saved = 0.0
        self._requests = 0

    def note(self, size: Size, waited_s: float) -> None:
        """For an attempt that was outrun, give how long it had waited by then."""
        if (waits := self._waits.get(size)) is None:
            if len(self._waits) >= _MOST_SIZES:
                del self._waits[min(self._waits, key=lambda rare: len(self._waits[rare].recent))]
            waits = self._waits[size] = _Waits()
        waits.recent.append(waited_s)
        waits.unsorted += 1

    def late_s(self, size: Size, config: Hedging) -> float | None:
        """None until enough is known of this size or of a somewhat larger one."""
        kind, bits = size
        for larger in range(bits, bits + 1 + _LARGER_TRIED):
            waits = self._waits.get((kind, larger))
            if waits is not None and len(waits.recent) >= LEAST_WAITS:
                if waits.unsorted * 16 > len(waits.ordered):
                    waits.ordered, waits.unsorted = sorted(waits.recent), 0
                ordered = waits.ordered
                rare_s = ordered[math.ceil((len(ordered) - 1) * config.percentile / 100)]
                return max(rare_s, ordered[len(ordered) // 2] * config.median_factor, LEAST_LATE_S)
        return None

    def can_afford(self, requests: int, config: Hedging) -> bool:
        """`requests` counts all that there have been."""
        earned, self._requests = (requests - self._requests) * config.budget, requests
        most = max(1, config.budget * _SAVED_REQUESTS) if config.budget else 0
        self._saved = min(self._saved + earned, most)
        return self._saved >= 1

    def spend(self) -> None:
        self._saved -= 1


def exchange_room(one: Ticket, other: Ticket) -> None:
    """Two running tickets of one lane take each other's place."""
    one.replica, other.replica = other.replica, one.replica
    one.tokens, other.tokens = other.tokens, one.tokens
    one.passed, other.passed = other.passed, one.passed
