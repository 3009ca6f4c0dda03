"""The gateway's live parts, as the records that the control process reads."""

import math
from collections.abc import Callable, Iterable

from backstay.gateway.fleet import Link
from backstay.policy.lanes import Lane
from backstay.policy.poison import Quarantine
from backstay.policy.tenant import Tenant
from backstay.records.canary import CanaryStatus
from backstay.records.status import LaneStatus, QuarantinedRequest, ReplicaStatus, TenantStatus


def of_replicas(
    links: Iterable[Link], canary: Callable[[Link], CanaryStatus | None]
) -> list[ReplicaStatus]:
    """A replica that was given a new URL is listed twice until its old requests end."""
    by_name: dict[str, ReplicaStatus] = {}
    for replica in (of_replica(link, canary(link)) for link in links):
        if replica.name in by_name:
            replica.name = f"{replica.name} ({replica.url})"
        by_name[replica.name] = replica
    return list(by_name.values())


def of_replica(link: Link, canary: CanaryStatus | None) -> ReplicaStatus:
    own, replica = link.config, link.replica
    return ReplicaStatus(
        name=replica.name,
        url=own.url,
        engine=link.engine,
        state=replica.state,
        reason=link.reason,
        breaker=replica.breaker.state,
        models=list(replica.models.values()),
        requests_in_flight=replica.slots,
        max_concurrency=replica.capacity.slots,
        capacity_source=replica.capacity.source,
        tokens_in_flight=replica.tokens,
        max_batch_tokens=_bound(replica.capacity.tokens),
        load=link.load,
        pool=own.pool,
        version=own.version,
        node=own.node,
        zone=own.zone,
        region=own.region,
        exclusions=dict(replica.exclusions),
        canary=canary,
    )


def of_lane(lane: Lane) -> LaneStatus:
    return LaneStatus(
        name=lane.name,
        max_input_tokens=_bound(lane.size.value),
        running=lane.running,
        concurrency=_bound(lane.concurrency.value),
        queued=lane.waiting,
        queue=lane.queue_limit,
        pools=sorted(lane.pools),
        shed=lane.shed,
    )


def of_tenant(tenant: Tenant) -> TenantStatus:
    return TenantStatus(tenant.name, tenant.priority_name, tenant.in_flight, len(tenant.users))


def of_quarantine(quarantine: Quarantine, now: float) -> list[QuarantinedRequest]:
    return [
        QuarantinedRequest(fingerprint, entry.tenant, entry.until_s - now)
        for fingerprint, entry in quarantine.entries.items()
        if entry.until_s > now
    ]


def _bound(value: float) -> int | None:
    return None if value == math.inf else int(value)
