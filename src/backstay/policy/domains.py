"""Failure domains: the nodes, zones and regions whose replicas can fail together."""

from typing import NamedTuple

from backstay.config.schema import Replica as ReplicaConfig
from backstay.records.status import DomainKind


class Domain(NamedTuple):
    kind: DomainKind
    path: tuple[str | None, ...]  # from the region down, since two regions may each have a zone `a`

    @property
    def name(self) -> str:
        return "/".join(filter(None, self.path))

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


def domains_of(own: ReplicaConfig) -> tuple[Domain, ...]:
    """The widest first."""
    path = own.region, own.zone, own.node
    kinds: tuple[DomainKind, ...] = ("region", "zone", "node")
    return tuple(Domain(kind, path[: i + 1]) for i, kind in enumerate(kinds) if path[i])


def site_of(domains: tuple[Domain, ...]) -> Domain | None:
    """The zone, or failing that the region."""
    return next((domain for domain in reversed(domains) if domain.kind != "node"), None)
