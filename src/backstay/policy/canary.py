"""Judges each answer to the canary, and decides which replicas get no traffic for it.

A replica is held to its own baseline. Where it has none, has restarted since, or no majority ever
shared that baseline, it is held to its peers of the same identity.
"""

import math
from collections.abc import Collection, Iterable
from itertools import islice

from backstay.policy import canary_idling
from backstay.policy.canary_distance import (
    DRIFT,
    EXACT,
    GROSS,
    UNRELATED,
    distance,
    is_degenerate,
    majority,
)
from backstay.policy.canary_watch import Watch
from backstay.policy.ejection import SLOW
from backstay.policy.replica import Replica
from backstay.policy.sparing import UP, can_spare, serves
from backstay.records.canary import Sample, Window

SOURCE = "canary"
_MOST_PEERS = 14


class Jury:
    def __init__(self, replicas: Iterable[Replica], interval_s: float, now: float) -> None:
        self.watches = {replica: Watch(replica, interval_s, now) for replica in replicas}
        self._idling: Watch | None = None  # one at a time

    def follow(self, replicas: Collection[Replica], interval_s: float, now: float) -> list[Watch]:
        """Watch just these from now on. Returns the watches that end, their replicas let back."""
        dropped = [self.watches.pop(gone) for gone in self.watches.keys() - set(replicas)]
        for watch in dropped:
            watch.replica.exclusions.pop(SOURCE, None)
            watch.replica.exclusions.pop(canary_idling.SOURCE, None)
            if watch is self._idling:
                self._idling = None
        for replica in replicas:
            if replica not in self.watches:
                self.watches[replica] = Watch(replica, interval_s, now)
            self.watches[replica].interval_s = interval_s
        return dropped

    def judge(self, watch: Watch, sample: Sample, now: float) -> None:
        if sample.identity != watch.identity:
            watch.begin(sample.identity, now)
        is_new_run = watch.latest is not None and watch.latest.run != sample.run
        if is_new_run:
            watch.has_restarted, watch.alert = True, ""
        watch.latest = sample
        watch.answered += 1
        if is_degenerate(sample, watch.baseline):
            watch.difference = UNRELATED
            watch.differ(sample, UNRELATED, "its output is degenerate", now, is_degenerate=True)
            return
        if self._is_as_before(watch, sample):
            watch.adopt(sample)
            watch.agree(sample, 0, now, at_once=True)
            watch.former, watch.is_vouched, watch.alert = None, False, ""
            return
        if not watch.is_vouched:
            self._review_baseline(watch)
        if watch.baseline is None:
            self._hold_to_peers(watch, sample, now, is_new_run)
            return
        by = watch.difference = distance(watch.baseline, sample)
        if by <= (EXACT if sample.idle and watch.is_firm else watch.noise):
            self._refine_baseline(watch, sample, by)
            watch.agree(sample, by, now, at_once=is_new_run)
        elif watch.has_restarted:
            self._hold_to_peers(watch, sample, now, is_new_run)
        else:
            watch.differ(sample, by, f"its answer has moved by {by:.2f} with no restart", now)
            self._pardon_if_all_alike(watch, sample, now)

    def decide(self, now: float, *, is_crowded: bool = False) -> list[Watch]:
        """Sets each replica's exclusions, and returns those that were taken out or let back."""
        if (was_idling := self._idling) is not None:
            # Evidence has the first claim on the room that there is.
            was_idling.replica.exclusions.pop(canary_idling.SOURCE, None)
        changed = self._exclude_the_odd(now)
        self._idling = self._choose_idling(now, is_crowded)
        if self._idling is not None:
            reason = "it is never idle, so its requests are let finish for a canary to run alone"
            self._idling.replica.exclusions[canary_idling.SOURCE] = reason
        if self._idling is not was_idling:
            changed += filter(None, (was_idling, self._idling))
        return changed

    def _choose_idling(self, now: float, is_crowded: bool) -> Watch | None:
        if (watch := self._idling) is not None:
            check = watch.idle_check
            has_hope = (check.tries or watch.awaits_answer) and not check.has_lapsed(now)
            if check.unsure and has_hope and self._may_idle(watch):
                return watch
            check.end(now)
            return None  # it takes requests again before the next one stops
        wanting = [
            w for w in self.watches.values() if w.idle_check.is_wanted(now, is_crowded=is_crowded)
        ]
        if not wanting:
            return None
        # With a firm baseline, its answer is known to have moved.
        watch = max(wanting, key=lambda w: (w.is_firm, w.idle_check.unsure))
        if not self._may_idle(watch):
            watch.idle_check.put_off(now + watch.interval_s)
            return None
        watch.idle_check.begin(now)
        return watch

    def _may_idle(self, watch: Watch) -> bool:
        own = watch.replica
        if watch.state != "good" or not serves(own):
            return False
        has_stand_in = any(r is not own and _can_stand_in(r, own) for r in self.watches)
        return has_stand_in and can_spare(own, self.watches)

    def _exclude_the_odd(self, now: float) -> list[Watch]:
        wanting, changed = [], []
        for replica, watch in self.watches.items():
            if watch.state == "suspect" or watch.state == "wrong" or SOURCE in replica.exclusions:
                watch.lapse(now, was_held=SOURCE in replica.exclusions)
                wanting.append((watch, replica.exclusions.pop(SOURCE, None) is not None))
        # The surest evidence gets the room that there is, and among equals whoever has it now.
        wanting.sort(key=lambda w: (not w[0].is_degenerate, w[0].state != "wrong", not w[1]))
        for watch, was_out in wanting:
            is_out = watch.wants_out(now) and (
                watch.is_degenerate or can_spare(watch.replica, self.watches, {SLOW})
            )
            if is_out:
                watch.replica.exclusions[SOURCE] = watch.reason
            if watch.state == "wrong" and watch.window is not None:
                if not is_out:
                    watch.window = Window(watch.window.from_s)
                elif watch.window.until_s is None:
                    watch.close_window(now)
                    watch.quarantines += 1
            if is_out != was_out:
                changed.append(watch)
        return changed

    def _is_as_before(self, watch: Watch, sample: Sample) -> bool:
        """No fault brings back an old answer by chance, so the one in between was the wrong one."""
        if watch.former is None or distance(watch.former, sample) > DRIFT:
            return False
        agreed = self._vote([watch, *self._peers(watch)])
        return agreed is None or distance(agreed, sample) <= DRIFT

    def _peers(self, watch: Watch) -> list[Watch]:
        alike = (
            other
            for replica, other in self.watches.items()
            if other is not watch and replica.state in UP and other.identity == watch.identity
        )
        return list(islice(alike, _MOST_PEERS))

    @staticmethod
    def _vote(voters: list[Watch]) -> Sample | None:
        agreed = majority([w.latest for w in voters if w.latest and not w.is_degenerate])
        for voter in voters:
            if agreed and voter.baseline and not voter.is_vouched:
                by = distance(agreed, voter.baseline)
                if by <= DRIFT:
                    voter.is_vouched, voter.alert = True, ""
                elif by > GROSS and voter.state == "good":
                    voter.ask_now()
        return agreed

    def _review_baseline(self, watch: Watch) -> None:
        """The first replica to answer had nobody to be compared with."""
        if watch.baseline is not None:
            agreed = self._vote([watch, *self._peers(watch)])
            if agreed and distance(agreed, watch.baseline) > GROSS:
                watch.disown_baseline()

    @staticmethod
    def _refine_baseline(watch: Watch, sample: Sample, by: float) -> None:
        if watch.has_restarted and by > EXACT:
            watch.is_firm = False  # the restart may have moved it a little, and load hides that
        watch.has_restarted = False
        if sample.idle and not watch.is_firm and watch.baseline and watch.state != "wrong":
            is_repeat = watch.baseline.idle and by <= EXACT
            watch.adopt(sample)
            watch.is_firm = is_repeat

    def _hold_to_peers(self, watch: Watch, sample: Sample, now: float, is_new_run: bool) -> None:
        peers = self._peers(watch)
        agreed = self._vote([watch, *peers])
        by = distance(agreed, sample) if agreed else 0
        if agreed:
            watch.difference = by
        # Other hardware or flags move an answer too, so a newcomer gets the wider margin.
        if by > (watch.noise if watch.baseline else GROSS):
            watch.differ(sample, by, f"its answer is {by:.2f} from that of most of its peers", now)
            return
        if watch.state == "wrong" and watch.odd is not None:
            was_slight = watch.odd_by <= DRIFT
            is_unmended = distance(watch.odd, sample) <= (EXACT if was_slight else DRIFT)
            if is_unmended and (was_slight or not agreed):
                return
        has_changed = watch.baseline is not None
        watch.agree(sample, 0, now, at_once=is_new_run)
        if watch.state != "good":
            return
        watch.adopt(sample)
        watch.is_vouched = agreed is not None and by <= DRIFT
        if watch.is_vouched:
            watch.alert = ""
        elif has_changed:
            watch.alert = "its answer changed at a restart, and no majority can say which is right"
        elif any(peer.latest and distance(peer.latest, sample) > DRIFT for peer in peers):
            watch.alert = "it answers unlike a peer: give each a version, if they differ by design"

    def _pardon_if_all_alike(self, watch: Watch, sample: Sample, now: float) -> None:
        if watch.state != "wrong":
            return
        peers = self._peers(watch)
        if peers and all(_has_moved_alike(peer, sample, watch.odd_by) for peer in peers):
            for each in (watch, *peers):
                each.odd = None
                each.adopt(each.latest or sample)
                each.agree(each.latest or sample, 0, now, at_once=True)
                each.is_vouched = True
                each.alert = "every replica's answer changed alike: look at what they share"


def _has_moved_alike(peer: Watch, sample: Sample, by: float) -> bool:
    """It need not be confirmed: with one replica out, the others may never be let fall idle."""
    near = min(DRIFT, max(EXACT, by / 2))
    if peer.latest is None or distance(peer.latest, sample) > near:
        return False
    return peer.state == "wrong" or bool(
        peer.baseline and distance(peer.baseline, peer.latest) > near
    )


def _can_stand_in(other: Replica, own: Replica) -> bool:
    return (
        serves(other)
        and (other.pool, other.version) == (own.pool, own.version)
        and all(
            name in other.models
            and (other.models[name].context_tokens or math.inf) >= (model.context_tokens or 0)
            for name, model in own.models.items()
        )
    )
