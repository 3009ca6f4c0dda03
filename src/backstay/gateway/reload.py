"""Puts a new config in force under running requests.

All that can fail or wait happens in `prepare`, which changes nothing. `commit` then runs in one
step. The tenants, lanes and replicas that requests hold are changed in place, never swapped.
"""

import asyncio
import logging
from time import monotonic
from typing import NamedTuple

from backstay.config.schema import Config
from backstay.gateway.attempt import Attempt
from backstay.gateway.fleet import Link
from backstay.gateway.traffic import Traffic
from backstay.gateway.upstream import Pool
from backstay.policy.limit import Limit
from backstay.policy.retry import RetryPolicy
from backstay.policy.scheduler import Scheduler
from backstay.policy.sizing import SizeRules
from backstay.records.problem import Problem

REMOVED = "removed"  # its key in a replica's exclusions
FIRST_POLL_S = 2.0

log = logging.getLogger("backstay.gateway")


class Prepared(NamedTuple):
    """Parts built from the new config. Those that have a running twin only lend it settings."""

    config: Config
    scheduler: Scheduler
    links: list[Link]


class Reloads:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._old_pools: list[tuple[Pool, Link, set[Attempt]]] = []  # and what still uses each

    async def prepare(self, config: Config) -> Prepared:
        """Raises Problem."""
        scheduler = Scheduler(config)
        links = await asyncio.to_thread(_links, config, scheduler)  # certificates load slowly
        # Were new replicas not polled first, replacing the last old one would refuse requests.
        known = {_identity(link) for link in self._traffic.fleet.links.values()}
        added = [link for link in links if _identity(link) not in known]
        await self._traffic.fleet.poll_once(added, FIRST_POLL_S)
        return Prepared(config, scheduler, links)

    def commit(self, prepared: Prepared) -> None:
        """Call `dispatch` once the replicas' exclusions are right."""
        traffic, config, now = self._traffic, prepared.config, monotonic()
        limits = config.limits
        links = self._commit_links(prepared)
        traffic.scheduler.reconfigure(config, prepared.scheduler, [link.replica for link in links])
        traffic.identity.reconfigure(config, now)
        priorities = {name: tenant.priority for name, tenant in traffic.identity.tenants.items()}
        for lane in traffic.scheduler.lanes:
            lane.queue.reconfigure(config.priority_ageing, priorities)
        traffic.sizes = SizeRules(limits, traffic.scheduler.lanes)
        for link in links:
            traffic.sizes.note_memory(link.replica.capacity.memory_tokens)
        traffic.sizer.reconfigure(config, traffic.sizes, priorities)
        if config.retry != traffic.config.retry:
            traffic.retries = RetryPolicy(config.retry, now)
        traffic.timeout = Limit("request_timeout", limits.request_timeout, limits.observe)
        traffic.config = config
        traffic.promises.reconfigure(now)
        self.sweep(now)

    def sweep(self, now: float) -> None:
        """Let go of whatever a reload removed, once its last request has ended."""
        fleet = self._traffic.fleet
        for replica, link in list(fleet.links.items()):
            if REMOVED in replica.exclusions and not (replica.slots or link.attempts):
                log.info("replica %r is removed", replica.name)
                fleet.forget(link)
        for pool, link, attempts in self._old_pools:
            attempts.intersection_update(link.attempts)
            pool.close_idle()
        self._old_pools = [old for old in self._old_pools if old[2]]
        self._traffic.identity.forget_removed()

    def _commit_links(self, prepared: Prepared) -> list[Link]:
        fleet = self._traffic.fleet
        running = {_identity(link): link for link in fleet.links.values()}
        links = []
        for fresh in prepared.links:
            link = running.pop(_identity(fresh), fresh)
            if link is not fresh:
                self._change(link, fresh)
            links.append(link)
        for link in running.values():
            link.replica.exclusions[REMOVED] = "it has left the config, and its requests run on"
        fleet.reconfigure(prepared.config, [*links, *running.values()])
        return links

    def _change(self, link: Link, fresh: Link) -> None:
        old, own, replica = link.config, fresh.config, link.replica
        link.config = own
        replica.exclusions.pop(REMOVED, None)
        replica.reconfigure(fresh.replica)
        # A certificate's file may have changed though its name has not.
        if (old.api_key, old.tls) != (own.api_key, own.tls) or own.tls.ca or own.tls.cert:
            self._old_pools.append((link.pool, link, set(link.attempts)))
            link.pool = fresh.pool
        link.engine = own.engine or link.engine
        if link.description is None:
            replica.models = fresh.replica.models
        elif (old.models, old.context_tokens) != (own.models, own.context_tokens):
            self._traffic.fleet.describe(link, link.description)
        if old != own:
            link.woken.set()


def _identity(link: Link) -> tuple[str, str]:
    return link.replica.name, link.config.url


def _links(config: Config, scheduler: Scheduler) -> list[Link]:
    links = []
    for own, replica in zip(config.replicas, scheduler.replicas, strict=True):
        try:
            links.append(Link(own, replica))
        except OSError as error:
            raise Problem(
                f"cannot load the tls files of replica {replica.name!r} ({error.strerror}); "
                "restore them"
            ) from None
    return links
