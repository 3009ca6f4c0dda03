"""Whether a model's replicas carry its load after their worst loss, and what to add if not."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal

from msgspec import Struct

from backstay.planning.layout import Labels, Member, domain_name, domains
from backstay.records.status import DomainKind

_MOST_ADDED = 1_000_000


class Addition(Struct):
    replicas: int
    like: str  # the replica whose capacity and price each one has
    where: dict[str, int]  # empty for nodes, where each gets a new one
    cost_per_hour: Decimal | None


class Loss(Struct):
    survives: bool | None  # None is unknown
    weakest: str | None  # None where there is no replica
    left_tokens_per_second: float  # of the capacity that is known
    shortfall_tokens_per_second: float | None
    add: Addition | None


def worst_loss(members: Sequence[Member], kind: DomainKind, load: float | None) -> Loss:
    if not members:
        return Loss(False, None, 0, load, None)
    taken = domains(members, kind)
    lost = {labels: _capacity(own) for labels, own in taken.items()}
    total, unknown = _capacity(members), sum(not member.is_known for member in members)
    weakest = max(taken, key=lambda labels: (lost[labels], len(taken[labels])))
    left = total - lost[weakest]
    needed = None if load is None else Decimal(str(load))

    def is_fatal(labels: Labels) -> bool:
        if len(taken[labels]) == len(members):
            return True
        is_rest_known = sum(not member.is_known for member in taken[labels]) == unknown
        return needed is not None and is_rest_known and total - lost[labels] < needed

    name = domain_name(weakest)
    if needed is not None and left >= needed:
        return Loss(True, name, float(left), 0, None)
    if not (fatal := list(filter(is_fatal, taken))):
        return Loss(None, name, float(left), None, None)
    weakest = max(fatal, key=lambda labels: (lost[labels], len(taken[labels])))
    left = total - lost[weakest]
    shortfall = None if needed is None else float(needed - left)
    add = None if needed is None or unknown else _addition(members, kind, lost, needed)
    return Loss(False, domain_name(weakest), float(left), shortfall, add)


def _capacity(members: Sequence[Member]) -> Decimal:
    return sum((member.capacity for member in members), Decimal(0))


def _addition(
    members: Sequence[Member], kind: DomainKind, lost: Mapping[Labels, Decimal], load: Decimal
) -> Addition | None:
    """The fewest of the commonest replica, in the zones or regions that exist if there are two."""
    sizes = Counter(member.capacity for member in members)
    like = max(members, key=lambda member: (sizes[member.capacity], member.capacity))
    size, spare, worst = like.capacity, _capacity(members) - load, max(lost.values())
    places = {} if kind == "node" else _places(members, kind, lost)

    def rooms(count: int) -> dict[str, int]:
        """How many each place can take before its own loss is too much."""
        return {name: int((spare + count * size - own) // size) for name, own in places.items()}

    def is_enough(count: int) -> bool:
        may_lose = spare + count * size
        return may_lose >= worst and (not places or sum(rooms(count).values()) >= count)

    count = bisect_left(range(_MOST_ADDED), True, key=is_enough)
    if count == _MOST_ADDED:
        return None
    where, to_place = {}, count
    # From the least room up, so that what one cannot take of an even share goes to the rest.
    for i, (name, room) in enumerate(sorted(rooms(count).items(), key=lambda pair: pair[1])):
        if share := min(room, to_place // (len(places) - i)):
            where[name] = share
            to_place -= share
    cost = None if like.per_hour is None else round(like.per_hour * count, 2)
    return Addition(count, like.name, where, cost)


def _places(
    members: Sequence[Member], kind: DomainKind, lost: Mapping[Labels, Decimal]
) -> dict[str, Decimal]:
    """Where replicas may go, with what a loss there takes already."""
    places = {domain_name(labels): own for labels, own in lost.items() if labels[-1]}
    unlabelled = _capacity([m for m in members if not (m.zone if kind == "zone" else m.region)])
    if not places:
        return {f"the present {kind}": unlabelled, f"a new {kind}": Decimal(0)}
    return places if len(places) > 1 else places | {f"a new {kind}": unlabelled}
