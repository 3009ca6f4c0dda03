"""Divides the room that promises want among the replicas, and leaves others a part of it."""

import heapq
import math
from collections import Counter
from typing import NamedTuple

from backstay.policy.replica import Replica


class Want(NamedTuple):
    tenant: str
    replicas: list[Replica]  # any of which would do
    slots: int


def most_kept(room: float) -> float:
    """Everyone else is left a fifth, and at least one."""
    return room if room == math.inf else room - math.ceil(room / 5)


def scaled(wanted: dict[str, int], most: float) -> dict[str, int]:
    """Where there is too little, all are cut in proportion."""
    total = sum(wanted.values())
    if total <= most:
        return wanted
    given = {name: int(slots * most // total) for name, slots in wanted.items()}
    for name in sorted(given, key=given.__getitem__)[: int(most) - sum(given.values())]:
        given[name] += 1
    return given


def allot(wants: list[Want]) -> tuple[Counter[Replica], list[int]]:
    """The slots to keep on each replica, and how many each want was given."""
    kept: Counter[Replica] = Counter()
    given, shared = [], dict[tuple[Replica, ...], int]()
    for want in wants:
        replicas, room = set(want.replicas), _room(want.replicas)
        rivals = {w.tenant: w.slots for w in wants if not replicas.isdisjoint(w.replicas)}
        fair = scaled(rivals | {want.tenant: want.slots}, most_kept(room))[want.tenant]
        given.append(_spread(kept, want.replicas, fair, most_kept(room)))
        shared[tuple(want.replicas)] = shared.get(tuple(want.replicas), 0) + given[-1]
    # When a replica is lost the others are full for minutes, so its part is kept twice.
    for group, slots in shared.items():
        if len(group) > 1:
            members = list(group)
            _spread(kept, members, math.ceil(slots / (len(group) - 1)), _room(members) // 2)
    return kept, given


def _room(replicas: list[Replica]) -> int:
    return sum(replica.capacity.slots for replica in replicas)


def _spread(kept: Counter[Replica], replicas: list[Replica], slots: int, most: float) -> int:
    """Evenly, but a replica that would be left with too little for others comes last."""
    slots = max(0, int(min(slots, most - sum(kept[replica] for replica in replicas))))

    def rank(index: int) -> tuple[bool, bool, int, int]:
        so_far, room = kept[replicas[index]], replicas[index].capacity.slots
        return so_far >= room, so_far >= most_kept(room), so_far, index

    turns = sorted(map(rank, range(len(replicas))))
    for _ in range(slots):
        index = turns[0][-1]
        kept[replicas[index]] += 1
        heapq.heapreplace(turns, rank(index))
    return slots
