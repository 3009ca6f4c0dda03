"""Each model's replicas as a plan sees them, and which of them fail together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import product
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from backstay.config.schema import Config, Replica
from backstay.ledger.cost.fleet import terms_of
from backstay.planning.measured import Throughput
from backstay.records.status import DomainKind, GatewayStatus, ReplicaStatus

KINDS: tuple[DomainKind, ...] = ("node", "zone", "region")
ANY_MODEL = "*"  # where nothing says what the replicas serve

# at_least: it has made this many, but has never been seen full.
Source = Literal["configured", "measured", "at_least", "unknown"]
Labels = tuple[str | None, ...]  # from the region down


class Member(Struct, frozen=True):
    name: str
    region: str | None
    zone: str | None
    node: str  # its URL's host, if it has no label
    tokens_per_second: float
    source: Source
    per_hour: Decimal | None

    @property
    def capacity(self) -> Decimal:
        """Exact, so that a layout which just carries its load is not failed by rounding."""
        return Decimal(str(self.tokens_per_second))

    @property
    def is_known(self) -> bool:
        return self.source in ("configured", "measured")


class Layout(Struct):
    models: dict[str, list[Member]]  # only those that count
    parents: dict[str, str]  # each adapter's base model
    out: list[str]  # replicas of a running fleet that take no requests now
    guessed: list[str]  # replicas assumed to serve every model


def layout_of(
    config: Config,
    gateway: GatewayStatus | None = None,
    measured: Mapping[str, Throughput] | None = None,
) -> Layout:
    live = {replica.name: replica for replica in gateway.replicas} if gateway else {}
    parents = {m.name: m.parent for r in live.values() for m in r.models if m.parent}
    served = {}
    for own in config.replicas:
        found = [model.name for model in live[own.label].models] if own.label in live else []
        served[own.label] = {parents.get(name, name) for name in found or own.models or ()}
    named = sorted(set().union(*served.values()))
    layout = Layout({name: [] for name in named or [ANY_MODEL]}, parents, [], [])
    terms = terms_of(config)
    for own in config.replicas:
        status = live.get(own.label)
        if own.cold_standby:
            continue
        if status and not _takes_requests(status):
            layout.out.append(own.label)
            continue
        if named and not served[own.label]:
            layout.guessed.append(own.label)
        rate, source = _capacity(own, status, (measured or {}).get(own.label))
        node = own.node or urlsplit(own.url).hostname or own.label
        price = _price(terms[own.label].per_hour)
        member = Member(own.label, own.region, own.zone, node, rate, source, price)
        for name in served[own.label] or layout.models:
            layout.models[name].append(member)
    return layout


def _takes_requests(status: ReplicaStatus) -> bool:
    return status.state == "ready" and status.breaker == "closed" and not status.exclusions


def _capacity(
    own: Replica, status: ReplicaStatus | None, seen: Throughput | None
) -> tuple[float, Source]:
    if own.tokens_per_second:
        return own.tokens_per_second, "configured"
    if not (status and seen and seen.tokens_per_second):
        return 0, "unknown"
    is_full = seen.was_full(status.max_concurrency)
    return seen.tokens_per_second, "measured" if is_full else "at_least"


def _price(per_hour: str | None) -> Decimal | None:
    if per_hour is None:
        return None
    exact = Fraction(per_hour)
    return Decimal(exact.numerator) / exact.denominator


def domains(members: Sequence[Member], kind: DomainKind) -> dict[Labels, list[Member]]:
    """What each domain's loss takes. A replica with no label is lost with any that may hold it."""
    depth = len(KINDS) - KINDS.index(kind)
    own: defaultdict[Labels, list[Member]] = defaultdict(list)
    for member in members:
        own[(member.region, member.zone, member.node)[:depth]].append(member)
    taken = {}
    for labels in own:
        vaguer = product(*((label, None) for label in labels))
        taken[labels] = [m for other in dict.fromkeys(vaguer) for m in own.get(other, ())]
    return taken


def domain_name(labels: Labels) -> str:
    return "/".join(filter(None, [*labels[:-1], labels[-1] or "(unlabelled)"]))
