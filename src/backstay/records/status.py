"""The gateway's live state, as it hands it to the control process. `None` means unknown."""

from typing import Literal

from msgspec import Struct

from backstay.records.canary import CanaryStatus
from backstay.records.engine import Load, ServedModel

# unknown: not yet polled. silent: it answers no poll, and is used only if no other can serve.
ReplicaState = Literal["unknown", "ready", "loading", "silent", "down"]
BreakerState = Literal["closed", "open", "probing"]
CapacitySource = Literal["configured", "reported", "learned"]


class ReplicaStatus(Struct):
    name: str
    url: str
    engine: str | None
    state: ReplicaState
    reason: str  # why it is not ready, with the mend where one is known
    breaker: BreakerState
    models: list[ServedModel]
    requests_in_flight: int
    max_concurrency: int
    capacity_source: CapacitySource
    tokens_in_flight: int
    max_batch_tokens: int | None
    load: Load
    pool: str
    version: str | None
    node: str | None
    zone: str | None
    region: str | None
    exclusions: dict[str, str] = {}  # why it gets no new request although it is up
    canary: CanaryStatus | None = None  # None where canaries are off


class LaneStatus(Struct):
    name: str
    max_input_tokens: int | None
    running: int
    concurrency: int | None
    queued: int
    queue: int
    pools: list[str] = []  # of the replicas that it uses


class TenantStatus(Struct):
    name: str
    priority: str
    requests_in_flight: int  # queued or running
    users_in_flight: int


class QuarantinedRequest(Struct):
    fingerprint: str
    tenant: str
    left_s: float


class GatewayStatus(Struct):
    pid: int
    started_s: float  # Unix time
    ready: bool  # what /readyz says
    draining: bool
    connections: int
    requests_in_flight: int
    body_bytes: int  # request bodies held now
    replicas: list[ReplicaStatus]
    lanes: list[LaneStatus]
    tenants: list[TenantStatus]
    warnings: list[str]
    records_lost: int = 0  # dropped because the journal could not take them
    advice_number: int = 0  # of the last advice that it took
    quarantined: list[QuarantinedRequest] = []
