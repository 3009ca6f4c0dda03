"""One replica's standing among its peers: serving, ejected as slow, or on its way back.

    serving --three slow paces in a row--> out --its wait, then two good probes--> slow start

A replica that is ejected again soon after its return waits twice as long. One whose peers stay full
is lent back, since slow answers are better than none.
"""

import math
from collections import deque

from backstay.config.schema import Ejection
from backstay.policy.pace import Pace

SLOW = "slow"  # its key in a replica's exclusions
LONGEST_WAIT_S = 600.0

_STRIKES = 3
_GOOD_PROBES = 2
_RELAPSE_WITHIN_S = 300.0


class Standing:
    def __init__(self) -> None:
        self.paces: deque[Pace] = deque(maxlen=12)
        self.is_out = False
        self.slowness = 1.0  # at its last pace, in times its peers'
        self.slow_pace: Pace | None = None
        self.probe_s = math.inf  # when it may next be probed
        self._strikes = self._good_probes = 0
        self._wait_s = 0.0
        self._back_s = -math.inf
        self._needed_s: float | None = None  # since when requests have waited on its full peers

    def judge(self, pace: Pace, expected_s: float, config: Ejection) -> None:
        slowness = pace.s_per_token / expected_s
        if slowness >= config.factor:
            self._strikes += 1
            self.slowness, self.slow_pace = slowness, pace
        else:
            self._strikes = 0

    def note_need(self, is_needed: bool, now: float) -> None:
        if not is_needed:
            self._needed_s = None
        elif self._needed_s is None:
            self._needed_s = now

    def is_needed(self, config: Ejection, now: float) -> bool:
        return self._needed_s is not None and now - self._needed_s >= config.wait

    @property
    def is_slow(self) -> bool:
        return self._strikes >= _STRIKES

    def eject(self, config: Ejection, now: float) -> None:
        is_relapse = now - self._back_s < _RELAPSE_WITHIN_S
        self._wait_s = min(self._wait_s * 2, LONGEST_WAIT_S) if is_relapse else 0
        self._wait_s = max(self._wait_s, config.wait)
        self.is_out, self.probe_s, self._good_probes = True, now + self._wait_s, 0

    def note_probe(self, slowness: float, config: Ejection, now: float) -> bool:
        """Whether it may come back. It must be well inside the limit, or it would not stay."""
        if slowness > (1 + config.factor) / 2:
            self._good_probes, self.probe_s = 0, now + self._wait_s
            return False
        self._good_probes += 1
        return self._good_probes >= _GOOD_PROBES

    def bring_back(self, now: float) -> None:
        """It seems mended, and starts slowly."""
        self.lend()
        self.paces.clear()
        self._strikes, self._back_s = 0, now

    def lend(self) -> None:
        """It is still slow, but cannot be spared."""
        self.is_out, self.probe_s, self._back_s = False, math.inf, -math.inf

    def most_slots(self, peers_slots: int, config: Ejection, now: float) -> int | None:
        """During a slow start, a growing share of what its busiest peer holds."""
        share = (now - self._back_s) / config.slow_start
        return None if share >= 1 or self.is_out else max(1, math.ceil(share * peers_slots))
