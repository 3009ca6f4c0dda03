"""The gateway's live parts, as the records that the control process reads."""

import math

from backstay.gateway.fleet import Link
from backstay.policy.lanes import Lane
from backstay.policy.tenant import Tenant
from backstay.records.canary import CanaryStatus
from backstay.records.status import LaneStatus, ReplicaStatus, TenantStatus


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
    )


def of_tenant(tenant: Tenant) -> TenantStatus:
    return TenantStatus(tenant.name, tenant.priority_name, tenant.in_flight, len(tenant.users))


def _bound(value: float) -> int | None:
    return None if value == math.inf else int(value)
