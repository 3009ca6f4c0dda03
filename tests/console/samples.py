"""A gateway's status for tests."""

from backstay.records.engine import Load, ServedModel
from backstay.records.status import GatewayStatus, LaneStatus, ReplicaStatus, TenantStatus


def replica_status(name="a1", **changes):
    fields = {
        "url": "http://127.0.0.1:8000",
        "engine": "vllm",
        "state": "ready",
        "reason": "",
        "breaker": "closed",
        "models": [ServedModel("m", 8192)],
        "requests_in_flight": 2,
        "max_concurrency": 8,
        "capacity_source": "configured",
        "tokens_in_flight": 300,
        "max_batch_tokens": None,
        "load": Load(running=2, waiting=0),
        "pool": "default",
        "version": None,
        "node": None,
        "zone": None,
        "region": None,
    }
    return ReplicaStatus(name=name, **fields | changes)


def gateway_status(**changes):
    fields = {
        "pid": 1,
        "started_s": 0.0,
        "ready": True,
        "draining": False,
        "connections": 3,
        "requests_in_flight": 2,
        "body_bytes": 0,
        "replicas": [replica_status()],
        "lanes": [LaneStatus("short", 2048, 2, None, 0, 256)],
        "tenants": [TenantStatus("acme", "normal", 2, 1)],
        "warnings": [],
    }
    return GatewayStatus(**fields | changes)
