"""The failure domains that a drill may take."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from backstay.config.schema import Replica
from backstay.drills.finding import NotApplicable
from backstay.policy.domains import Domain
from backstay.records.status import DomainKind, ReplicaStatus

_DEPTHS = {"region": 1, "zone": 2, "node": 3}
_Path = tuple[str | None, ...]


def losable(
    replicas: Mapping[str, Replica | ReplicaStatus], kind: DomainKind
) -> dict[str, list[str]]:
    """What each loss takes, with the replicas that do not say where they are.

    Raises NotApplicable.
    """
    paths = {
        name: (own.region, own.zone, own.node or urlsplit(own.url).hostname)[: _DEPTHS[kind]]
        for name, own in replicas.items()
    }

    def may_hold(domain: _Path, path: _Path) -> bool:
        return all(own in (None, label) for own, label in zip(path, domain, strict=True))

    domains = {
        str(Domain(kind, domain)): [name for name in paths if may_hold(domain, paths[name])]
        for domain in dict.fromkeys(paths.values())
        if domain[-1]
    }
    if not domains:
        raise NotApplicable(f"no replica names its {kind}")
    if any(len(names) == len(replicas) for names in domains.values()):
        raise NotApplicable(f"every replica may be in one {kind}, whose loss is an outage")
    return domains


def each_alone(replicas: Mapping[str, object]) -> dict[str, list[str]]:
    """Raises NotApplicable."""
    if len(replicas) < 2:
        raise NotApplicable("there is one replica, whose loss is an outage")
    return {name: [name] for name in replicas}
