"""The gateway's live state, as it hands it to the control process. `None` means unknown."""

from typing import Literal

from msgspec import Struct

from backstay.records.canary import CanaryStatus
from backstay.records.drill import RunningDrill
from backstay.records.engine import Load, ServedModel

# unknown: not yet polled. silent: it answers no poll, and is used only if no other can serve.
ReplicaState = Literal["unknown", "ready", "loading", "silent", "down"]
BreakerState = Literal["closed", "open", "probing"]
CapacitySource = Literal["configured", "reported", "learned"]
DomainKind = Literal["region", "zone", "node"]
# What a queue waits for. `slots` are those that an engine reported, or that were learned.
Hold = Literal[
    "slots",
    "kv_tokens",
    "max_concurrency",
    "max_batch_tokens",
    "lane_concurrency",
    "global_concurrency",
    "no_replica",
]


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
    shed: int = 0  # requests refused for lost capacity, since the gateway started


class TenantStatus(Struct):
    name: str
    priority: str
    requests_in_flight: int  # queued or running
    users_in_flight: int


class QuarantinedRequest(Struct):
    fingerprint: str
    tenant: str
    left_s: float


class DomainStatus(Struct):
    kind: DomainKind
    name: str  # after those that hold it, as in `eu/dc-a`
    is_lost: bool  # by itself, or with a wider one
    is_near: bool  # the gateway prefers it
    replicas: int
    ready: int
    requests_in_flight: int
    outages: int  # its own, since the gateway started


class Outage(Struct):
    """A lost domain that is not part of a wider lost one."""

    kind: DomainKind
    name: str
    since_s: float  # Unix time
    reason: str  # that of one of its replicas
    replicas: list[str]


class VersionStatus(Struct):
    name: str | None  # None for replicas that have no version
    weight: float
    share: float  # of new sessions, with any rollback in force
    replicas: int
    ready: int


class SplitStatus(Struct):
    model: str
    versions: list[VersionStatus]
    earlier: str | None  # where a rollback goes, unless it names a version
    rolled_back_to: str | None = None
    rolled_back_s: float | None = None  # Unix time


class ModelDemand(Struct):
    name: str
    parent: str | None  # a LoRA adapter's base model
    replicas: int
    ready: list[str]  # its replicas that take requests
    running: int = 0
    queued: int = 0
    # Of its running requests, and of the queued ones that another replica could start.
    wanted_slots: int = 0
    wanted_tokens: int = 0
    longest_wait_s: float = 0.0
    hold: Hold | None = None  # of the request that has waited longest
    awaited: list[str] = []  # the replicas that could take that request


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
    domains: list[DomainStatus] = []
    outages: list[Outage] = []
    splits: list[SplitStatus] = []
    models: list[ModelDemand] = []
    drill: RunningDrill | None = None
