"""One replica's standing with the canaries, and when its next one is due.

unknown, good --differs--> suspect --confirmed--> wrong --three passes--> good
                           suspect --passes--> good
                           suspect --never confirmed--> unknown
"""

import math

from backstay.policy.bucket import Bucket
from backstay.policy.canary_distance import DRIFT, EXACT, GROSS, distance
from backstay.policy.canary_idling import IdleCheck
from backstay.policy.replica import Replica
from backstay.records.canary import CanaryState, Identity, Sample, Window

PASSES_TO_RETURN = 3
SUSPICION_S = 60.0
PROMPTED_AT_ONCE = 3
INTERVALS_PER_PROMPTED = 10
_REST = 30  # times as long as it was held, before one that would not fall idle is held again
_EARLY = 0.25  # of an interval, in which a gap in the load is taken
_FOLLOW_UPS = 4
_ASKED_GAP_S = 1.0
_REFUSED_INTERVALS = 10


class Watch:
    def __init__(self, replica: Replica, interval_s: float, now: float) -> None:
        self.replica = replica
        self.state: CanaryState = "unknown"
        self.reason = "no canary has been answered yet"
        self.window: Window | None = None
        self.charge: tuple[Identity, str] | None = None  # whose the window is, and why
        self.answered = self.unanswered = self.quarantines = 0
        self.odd_answers = self.prompted = 0
        self.idle_check = IdleCheck()
        self._prompts = Bucket(PROMPTED_AT_ONCE, 0, now)
        self.difference: float | None = None
        self.good_s: float | None = None
        self.identity: Identity | None = None
        self.interval_s = interval_s
        self._due_s = self._sent_s = self._rested_s = -math.inf
        self._suspected_s = -math.inf
        self._follow_ups = 0
        self._first_s = now  # no answer under its present identity is older
        self.begin(None, now)

    def begin(self, identity: Identity | None, now: float) -> None:
        """Forget all that was learned under another identity."""
        if self.identity is not None:
            self._note_unconfirmed(now)
            self.close_window(now)
            self.state, self.reason = "unknown", "its identity has changed"
            self._first_s = self._near_s
        self.identity = identity
        self.baseline: Sample | None = None
        self.former: Sample | None = None  # the first baseline that gave way to a far one
        self.latest: Sample | None = None
        self.odd: Sample | None = None  # the last answer that differed
        self.odd_by = 0.0
        self.is_firm = False  # two idle answers have agreed on the baseline
        self.is_vouched = False  # a majority has shared the baseline
        self.has_restarted = False  # since the baseline was last matched
        self.is_degenerate = False
        self.noise = DRIFT  # what load alone does to its answers
        self.alert = ""
        self._strikes = self._passes = 0
        self._exact_s: float = self._first_s
        self._near_s: float = self._first_s

    # When to send.

    def is_due(self, now: float) -> bool:
        is_idle = not self.replica.slots
        if self.state == "suspect" and self._follow_ups and (is_idle or self.is_gross):
            return True
        if self.idle_check.tries and is_idle:
            return True
        early_s = self.interval_s * _EARLY if is_idle else 0
        return now >= self._due_s - early_s and now >= self._sent_s + self._least_gap_s

    @property
    def _least_gap_s(self) -> float:
        return min(_ASKED_GAP_S, self.interval_s / 2)

    def note_sent(self, now: float) -> None:
        """One sent early in a gap does not bring the next forward, so gaps add no canaries."""
        is_early = now < self._due_s <= now + self.interval_s * _EARLY
        self._due_s = (self._due_s if is_early else now) + self.interval_s
        self._sent_s = now
        self._follow_ups = max(0, self._follow_ups - 1)
        if self.idle_check.tries and not self.replica.slots:
            self.idle_check.tries -= 1

    @property
    def awaits_answer(self) -> bool:
        return self.latest is None or self.latest.sent_s < self._sent_s

    def ask_now(self) -> None:
        self._due_s = -math.inf

    def note_odd_answer(self, now: float) -> None:
        """A caller can ask for repetition, so the canaries that it prompts have a budget."""
        self.odd_answers += 1
        self._prompts.per_second = 1 / (self.interval_s * INTERVALS_PER_PROMPTED)
        if now < self._due_s and not self._prompts.wait_s(1, now):
            self._prompts.spend(1, now)
            self.prompted += 1
            self.ask_now()

    # What it has earned.

    @property
    def is_gross(self) -> bool:
        return self.odd is not None and self.odd_by > GROSS

    def wants_out(self, now: float) -> bool:
        if self.state == "suspect":
            return self.is_gross or self._suspected_s >= self._rested_s
        return self.state == "wrong"

    def miss(self, reason: str, now: float, *, is_refusal: bool = False) -> None:
        """No answer is no evidence: it neither condemns nor clears."""
        self.unanswered += 1
        if is_refusal:
            self._due_s = now + self.interval_s * _REFUSED_INTERVALS
        self.skip(reason)

    def skip(self, reason: str) -> None:
        if self.state in ("unknown", "good"):
            self.state, self.reason = "unknown", reason

    def lapse(self, now: float, *, was_held: bool) -> None:
        wait_s = SUSPICION_S if self.is_gross else self.idle_check.wait_s
        if self.state == "suspect" and now >= self._suspected_s + wait_s:
            if was_held and not self.is_gross:
                self._rested_s = now + wait_s * _REST
                self.idle_check.wait_longer()
            self._note_unconfirmed(now)
            self.state, self.reason = "unknown", "a difference could not be confirmed"
            self.odd, self.is_degenerate = None, False

    def _note_unconfirmed(self, now: float) -> None:
        """A gross difference that no canary took back: its answers are still in doubt."""
        if self.state == "suspect" and self.is_gross and self.odd is not None:
            self.window = Window(self._near_s, now)
            self.charge = self.odd.identity, f"{self.reason} (no second canary confirmed it)"

    def adopt(self, sample: Sample) -> None:
        if self.former is None and self.baseline and distance(self.baseline, sample) > GROSS:
            self.former = self.baseline
        self.baseline, self.is_firm, self.has_restarted = sample, False, False
        self._exact_s = sample.sent_s

    def agree(self, sample: Sample, by: float, now: float, *, at_once: bool = False) -> None:
        if self.state == "wrong":
            if self.odd_by <= self.noise and not sample.idle and not at_once:
                return  # load could hide what it was condemned for
            self._passes += 1
            if self._passes < PASSES_TO_RETURN and not at_once:
                return
            self.close_window(now)
        elif at_once:
            self._note_unconfirmed(now)
        elif self.odd is not None and not self.odd.idle and self.odd_by <= GROSS:
            # Load alone did that, so as much again is no reason to hold its traffic.
            self.noise = min(GROSS, max(self.noise, self.odd_by * 1.25))
        self.state, self.reason, self.odd, self.is_degenerate = "good", "", None, False
        self.good_s = self._near_s = sample.sent_s
        if by <= EXACT:
            self._exact_s = sample.sent_s
        is_sure = self.is_firm and (sample.idle or by <= EXACT)
        self.idle_check.unsure = 0 if is_sure else self.idle_check.unsure + 1

    def differ(
        self, sample: Sample, by: float, reason: str, now: float, *, is_degenerate: bool = False
    ) -> None:
        odd, was_gross = self.odd, self.is_gross
        is_slight = by <= self.noise
        if self.state == "suspect" and odd is not None:
            are_idle = sample.idle and odd.idle
            if is_slight and are_idle and distance(odd, sample) > EXACT:
                self.agree(sample, by, now)  # it wavers, as under load that cannot be seen
                return
            is_again = are_idle or (was_gross and by > GROSS)
            self._strikes = self._strikes + 1 if is_again else 1
        elif self.state != "wrong":
            self.state, self._strikes = "suspect", 1
            self._follow_ups, self._suspected_s = _FOLLOW_UPS, now
        self.odd, self.odd_by, self.reason, self._passes = sample, by, reason, 0
        self.is_degenerate = is_degenerate
        if self.state == "suspect" and self._strikes >= (3 if is_slight else 2):
            self.state = "wrong"
            self.window = Window(self._exact_s if is_slight else self._near_s)
            self.charge = sample.identity, reason

    def disown_baseline(self) -> None:
        """It was outvoted, so no canary that matched it was a good one."""
        self.baseline = self.good_s = None
        self._exact_s = self._near_s = self._first_s

    def close_window(self, now: float) -> None:
        if self.window is not None and self.window.until_s is None:
            self.window = Window(self.window.from_s, now)
