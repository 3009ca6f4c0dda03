"""Routing for a fleet that has failure domains or versions. Any other fleet never comes here.

A request *waits* for its version, and for replicas that are not in doubt. Among those with room it
*prefers* to be away from where it has failed, then near the gateway, then on the least loaded.
"""

import itertools
from collections.abc import Container, Mapping

from msgspec.structs import replace

from backstay.config.schema import Config
from backstay.policy import routing
from backstay.policy.catalog import Catalog
from backstay.policy.nearness import Nearness
from backstay.policy.outages import Outages
from backstay.policy.replica import Replica
from backstay.policy.split import Split
from backstay.policy.ticket import Ticket


class Placement:
    def __init__(self, config: Config, catalog: Catalog, outages: Outages) -> None:
        self._catalog = catalog
        self._outages = outages
        self._draws = itertools.count()
        self._rollbacks: Mapping[str, str] = {}
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._config = config
        is_located = config.location.zone or config.location.region
        self.nearness = Nearness(config) if is_located else None
        self.roll_back(self._rollbacks)

    def roll_back(self, versions: Mapping[str, str]) -> None:
        """By model, and all that there are. One to a version that no replica has lies idle."""
        self._rollbacks, models = versions, self._config.models
        known = {replica.version for replica in self._config.replicas}
        self.splits = {name: Split(own.versions) for name, own in models.items() if own.versions}
        for name, version in versions.items():
            if version in known:
                self.splits[name] = Split(models[name].versions if name in models else [], version)

    @property
    def is_needed(self) -> bool:
        return bool(self.splits or self._outages.members)

    def split_of(self, name: str) -> Split | None:
        """An adapter with no split of its own follows its base model."""
        models = self._catalog.models
        if not self.splits or name in self.splits or name not in models:
            return self.splits.get(name)
        by_model = {models[key].name: split for key, split in self.splits.items() if key in models}
        return by_model.get(name) or by_model.get(models[name].parent or "")

    def version(self, replicas: list[Replica], ticket: Ticket, now: float) -> str:
        """The one that it would wait for now. Empty if its model is not split."""
        if self.split_of(ticket.route[0]) is None:
            return ""
        return next((r.version or "" for r in self.eligible(replicas, ticket, now)), "")

    def keeps_version(self, replicas: list[Replica], ticket: Ticket, now: float) -> bool:
        """Whether it would get the same version if it avoided no replica."""
        unhindered = replace(ticket, avoid=(), draw=self._key(ticket))
        return self.version(replicas, ticket, now) == self.version(replicas, unhindered, now)

    def eligible(self, replicas: list[Replica], ticket: Ticket, now: float) -> list[Replica]:
        """The able replicas that it waits for. Empty only if none is able."""
        able = _without(routing.able(replicas, ticket, now), self._outages.cut_off)
        split = self.split_of(ticket.route[0])
        if split is not None and len(versions := {r.version or "" for r in able}) > 1:
            version = split.pick(self._key(ticket), versions)
            able = [replica for replica in able if (replica.version or "") == version]
        # A doubt is brief, so it does not take a session off its version.
        able = _without(able, self._outages.doubted)
        if ticket.avoid and able:
            # A dead zone has all the room, and would use up a retry's attempts in a millisecond.
            least = min(_failed_domains(replica, ticket) for replica in able)
            able = [
                replica
                for replica in able
                if _failed_domains(replica, ticket) == least
                or self._outages.has_outlived(replica, ticket.queued_s, now)
            ]
        return able

    def choose(
        self, replicas: list[Replica], ticket: Ticket, turn: int, now: float
    ) -> Replica | None:
        nearness, doubted = self.nearness, self._outages.doubted
        if not (nearness or doubted or ticket.avoid or self.split_of(ticket.route[0])):
            return routing.choose(replicas, ticket, turn, now)
        roomy = [r for r in self.eligible(replicas, ticket, now) if routing.takes(r, ticket)]
        if not roomy:
            return None
        traffic = ticket.route[0], ticket.lane
        ranks = nearness.ranks(traffic, roomy) if nearness else {}

        def rank(replica: Replica) -> tuple[int, ...]:
            shared = _failed_domains(replica, ticket) if ticket.avoid else 0
            distance = ranks.get(replica.site, 0)
            return replica in doubted, shared, distance, replica.tokens, replica.chosen_turn

        best = min(roomy, key=rank)
        best.chosen_turn = turn
        if nearness:
            nearness.note_start(traffic, replicas, best)
        return best

    def _key(self, ticket: Ticket) -> str:
        tenant, user = ticket.caller
        if ticket.session:
            return f"session\n{tenant}\n{ticket.session}"
        if user:
            return f"user\n{tenant}\n{user}"
        ticket.draw = ticket.draw or str(next(self._draws))
        return ticket.draw


def _failed_domains(replica: Replica, ticket: Ticket) -> int:
    """How many of its domains hold a replica that the request has failed on."""
    return sum(any(domain in left.domains for left in ticket.avoid) for domain in replica.domains)


def _without(replicas: list[Replica], suspected: Container[Replica]) -> list[Replica]:
    """Suspicion is soft evidence, so it never takes out more than half."""
    if not suspected:
        return replicas
    others = [replica for replica in replicas if replica not in suspected]
    return others if 2 * len(others) >= len(replicas) else replicas
