"""Whether a whole replica has stopped making tokens.

Silence alone proves little: a plain call, a long prefill, a model being loaded and a reasoning
model are all silent. So a replica has stalled only if it has ignored a one-token probe, has had
time for every prompt that it holds, and would have shown progress if it had made any.
"""

import statistics
from collections import deque

from msgspec import Struct

UNMEASURED_S_PER_TOKEN = 0.002
_LEAST_S_PER_TOKEN = 0.001  # hits in the prefix cache make the measured pace look quick
_PREFILL_MARGIN = 3
# These load a model once. Others may unload it when idle, and take minutes to load it again.
_ALWAYS_WARM = ("vllm", "sglang")
_WARM_S = 60.0


class Silence(Struct):
    """What is known of a replica that holds requests and has sent none of them anything."""

    since_s: float
    prompt_tokens: int  # that it may still be reading
    was_streaming: bool  # a stream that had no reason to pause has paused
    is_warm: bool  # it has lately answered for every model that is waiting on it
    counter_stands: bool  # the engine's own count of steps was read afresh, and has not moved
    ignores_polls: bool


class StallRule:
    """For one replica."""

    def __init__(self) -> None:
        self._s_per_token: deque[float] = deque(maxlen=16)

    def note_first_token(self, prompt_tokens: int, waited_s: float) -> None:
        self._s_per_token.append(waited_s / max(1, prompt_tokens))

    def has_stalled(self, silence: Silence, timeout_s: float, now: float) -> bool:
        """Ask only while a probe is unanswered."""
        would_show = silence.was_streaming or (
            silence.is_warm and (silence.counter_stands or silence.ignores_polls)
        )
        pace = UNMEASURED_S_PER_TOKEN
        if self._s_per_token:
            pace = max(statistics.median(self._s_per_token) * _PREFILL_MARGIN, _LEAST_S_PER_TOKEN)
        return would_show and now - silence.since_s >= timeout_s + silence.prompt_tokens * pace


def is_warm(engine: str | None, answered_s: float | None, now: float) -> bool:
    return answered_s is not None and (engine in _ALWAYS_WARM or now - answered_s < _WARM_S)
