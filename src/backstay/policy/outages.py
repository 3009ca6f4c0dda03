"""Sees the failure of a node, zone or region as one event.

When one replica fails, those that share a domain with it are *doubted* until they next show life,
which takes a sound one a single poll. A domain is *lost* when none of its replicas shows any. That
is told once the doubts are settled, and only for the widest domain.
"""

import math
from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from backstay.policy.domains import Domain
from backstay.policy.replica import Replica

STALL = "stall"  # its key in a replica's exclusions
_SETTLE_S = 0.5
_DOUBT_COMES_S = 1.0  # after a failed attempt, if its replica is down
_LONGEST_UNTOLD_S = 8.0  # a replica that flaps must not hide the news


class _Standing(Enum):
    UP = auto()
    MUTE = auto()  # it has left a poll unanswered, as a busy one may
    FAILED = auto()
    STARTING = auto()


_GONE = (_Standing.MUTE, _Standing.FAILED)


class News(NamedTuple):
    lost: list[Domain]
    back: dict[Domain, float]  # and for how long each was lost


class Outages:
    def __init__(self, replicas: list[Replica]) -> None:
        self.members: dict[Domain, list[Replica]] = {}
        self.doubted: dict[Replica, float] = {}  # since when
        self.cut_off: set[Replica] = set()  # in a lost domain, and not yet found out by itself
        self.told: dict[Domain, float] = {}  # the outages, and when each began
        self.losses = Counter[Domain]()
        self._standing: dict[Replica, _Standing] = {}
        self._alive_s: dict[Replica, float] = {}
        self._lost: dict[Domain, float] = {}
        self._changed_s = -math.inf
        self._untold_s: float | None = None
        self.reconfigure(replicas)

    def reconfigure(self, replicas: list[Replica]) -> None:
        self.members = {}
        for replica in replicas:
            for domain in replica.domains:
                self.members.setdefault(domain, []).append(replica)
        self._standing = {r: self._standing.get(r, _Standing.STARTING) for r in replicas}
        self.doubted = {r: since_s for r, since_s in self.doubted.items() if r in self._standing}
        self._alive_s = {r: self._alive_s.get(r, -math.inf) for r in replicas}
        self.cut_off.intersection_update(replicas)
        self.told = {d: since_s for d, since_s in self.told.items() if d in self.members}
        self.losses = Counter({domain: self.losses[domain] for domain in self.members})

    def note(self, replica: Replica, alive_s: float, is_mute: bool, now: float) -> set[Replica]:
        """`alive_s` is its last answer or token. Returns the replicas to poll at once."""
        before = self._standing.get(replica)
        if before is None:
            return set()
        self._alive_s[replica] = alive_s
        if alive_s > self.doubted.get(replica, math.inf):
            del self.doubted[replica]
        is_mute |= before is _Standing.MUTE and replica in self.doubted
        standing = self._standing[replica] = _standing(replica, is_mute)
        if standing is before:
            return set()
        self.note_change(now)
        self.cut_off.discard(replica)
        self.doubted.pop(replica, None)
        if standing is _Standing.MUTE:
            self.doubted[replica] = now
        mates = {mate for domain in replica.domains for mate in self.members[domain]} - {replica}
        if before is _Standing.UP and standing in _GONE:
            sound = {mate for mate in mates if self._standing[mate] is _Standing.UP}
            self.doubted = dict.fromkeys(sound, now) | self.doubted
            return sound
        if standing is _Standing.UP and before in _GONE:
            return {mate for mate in mates if self._standing[mate] is _Standing.FAILED}
        return set()

    def note_change(self, now: float) -> None:
        """`review` will give news, even if it is that no domain has changed."""
        self._changed_s = now
        if self._untold_s is None:
            self._untold_s = now

    def review(self, now: float) -> News | None:
        """`None` while nothing has changed, or the picture is still changing."""
        lost = {d: self._lost.get(d, now) for d in self.members if self._is_lost(d)}
        if lost.keys() != self._lost.keys():
            self.note_change(now)
        self._lost = lost
        self.cut_off = {r for r in self._members_of(lost) if self._standing[r] is _Standing.MUTE}
        if self._untold_s is None:
            return None
        is_changing = now - self._changed_s < _SETTLE_S or any(
            self._standing[replica] is _Standing.UP for replica in self.doubted
        )
        if is_changing and now - self._untold_s < _LONGEST_UNTOLD_S:
            return None
        widest = {next(d for d in r.domains if d in lost) for r in self._members_of(lost)}
        news = News(
            [domain for domain in lost if domain in widest and domain not in self.told],
            {domain: now - since_s for domain, since_s in self.told.items() if domain not in lost},
        )
        self.told = {domain: since_s for domain, since_s in lost.items() if domain in widest}
        self.losses.update(news.lost)
        self._untold_s = None
        return news

    def has_outlived(self, replica: Replica, failed_s: float, now: float) -> bool:
        """Whether a neighbour's failure at `failed_s` seems to have spared it."""
        if replica in self.doubted:
            return False
        return self._alive_s[replica] > failed_s or now - failed_s >= _DOUBT_COMES_S

    def is_lost(self, domain: Domain) -> bool:
        """As far as has been told, by itself or as part of a wider one."""
        return any(told.path == domain.path[: len(told.path)] for told in self.told)

    def _members_of(self, domains: Iterable[Domain]) -> set[Replica]:
        return {replica for domain in domains for replica in self.members[domain]}

    def _is_lost(self, domain: Domain) -> bool:
        members = self.members[domain]
        standings = {self._standing[replica] for replica in members}
        if _Standing.UP in standings or (domain.kind == "node" and len(members) == 1):
            return False
        if domain in self._lost:
            return True  # until one of them serves again
        if _Standing.STARTING in standings:
            return False
        # One mute replica is only busy. If the whole fleet is mute, the cause is no domain.
        return _Standing.MUTE not in standings or (
            len(members) > 1
            and any(s is _Standing.UP and r not in self.doubted for r, s in self._standing.items())
        )


def _standing(replica: Replica, is_mute: bool) -> _Standing:
    if replica.state in ("down", "silent") or STALL in replica.exclusions:
        return _Standing.FAILED
    if replica.state != "ready":
        return _Standing.STARTING
    return _Standing.MUTE if is_mute else _Standing.UP
