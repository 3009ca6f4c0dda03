"""When a replica that is never idle is made so, to tell a small difference from drift."""

import math

SOURCE = "idle_check"
SHARE = 0.0015  # of a replica's time
FIRST_WAIT_S = 60.0
LONGEST_WAIT_S = 960.0
UNSURE = 5  # canaries in a row
UNSURE_IF_CROWDED = 40
_TRIES = 4


class IdleCheck:
    def __init__(self) -> None:
        self.count = 0
        self.unsure = 0  # passes in a row that could hide a small difference
        self.tries = 0  # canaries left to send once it has no requests
        self.since_s: float | None = None  # None unless one is under way
        self.wait_s = FIRST_WAIT_S  # for its requests to end
        self._rested_s = -math.inf

    def is_wanted(self, now: float, *, is_crowded: bool) -> bool:
        enough = UNSURE_IF_CROWDED if is_crowded else UNSURE
        return self.unsure >= enough and now >= self._rested_s

    def put_off(self, until_s: float) -> None:
        self._rested_s = until_s

    def begin(self, now: float) -> None:
        self.since_s, self.tries = now, _TRIES
        self.count += 1

    def has_lapsed(self, now: float) -> bool:
        return self.since_s is not None and now - self.since_s >= self.wait_s

    def end(self, now: float) -> None:
        """However it ended, the time that it took is paid for before the next."""
        if self.since_s is not None:
            self._rested_s = self.since_s + (now - self.since_s) / SHARE
            if self.has_lapsed(now):
                self.wait_longer()
        self.since_s, self.tries = None, 0

    def wait_longer(self) -> None:
        self.wait_s = min(LONGEST_WAIT_S, self.wait_s * 2)
