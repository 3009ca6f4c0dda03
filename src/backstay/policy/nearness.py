"""Prefers the gateway's own zone, and keeps a small share of live traffic on each far one."""

from collections.abc import Hashable

from backstay.config.schema import Config
from backstay.policy.domains import Domain, domains_of, site_of
from backstay.policy.replica import Replica

_DUE, _NEAR, _SAME_REGION, _FAR = range(4)
_MOST_REMEMBERED = 4096


class Nearness:
    def __init__(self, config: Config) -> None:
        own = config.location
        self._far_share = own.far_share
        in_zone = (r.region for r in config.replicas if own.zone and r.zone == own.zone)
        region = own.region or next(in_zone, None)
        self._distances: dict[Domain | None, int] = {}
        for replica in config.replicas:
            distance = _FAR
            if replica.region == region and own.zone in (None, replica.zone):
                distance = _NEAR
            elif region and replica.region == region:
                distance = _SAME_REGION
            self._distances[site_of(domains_of(replica))] = distance
        # By model and lane, the requests that have gone elsewhere since each far site had one.
        self._passed_over: dict[Hashable, dict[Domain | None, int]] = {}

    def is_near(self, site: Domain) -> bool:
        return self._distances.get(site) == _NEAR

    def ranks(self, traffic: Hashable, replicas: list[Replica]) -> dict[Domain | None, int]:
        """By site. The lowest is preferred."""
        ranks = {r.site: self._distances.get(r.site, _FAR) for r in replicas}
        passed_over = self._passed_over.get(traffic, {})
        for site, count in passed_over.items():
            if site in ranks and (count + 1) * self._far_share >= len(passed_over):
                ranks[site] = _DUE
        return ranks

    def note_start(self, traffic: Hashable, replicas: list[Replica], chosen: Replica) -> None:
        if len(self._passed_over) > _MOST_REMEMBERED:
            self._passed_over.clear()
        distances = {r.site: self._distances.get(r.site, _FAR) for r in replicas}
        nearest, before = min(distances.values()), self._passed_over.get(traffic, {})
        self._passed_over[traffic] = {
            site: 0 if site == chosen.site else before.get(site, 0) + 1
            for site, distance in distances.items()
            if distance > nearest
        }
