"""Every config key, with its type, default and meaning. Durations are in seconds here."""

from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field

from backstay.config.alerts import Alerts
from backstay.config.costs import Costs, Exact, Gpus
from backstay.config.drills import Drills
from backstay.config.feedback import Feedback
from backstay.config.planning import Planning, Throughput
from backstay.config.provisioned import Provisioned
from backstay.config.section import Section as Section
from backstay.config.slo import Objective
from backstay.config.telemetry import Telemetry
from backstay.config.values import (
    Address,
    Amount,
    Bytes,
    Count,
    HeaderName,
    Listen,
    Name,
    Seconds,
    Secret,
    Url,
    Weight,
)

EngineName = Literal["vllm", "sglang", "llamacpp", "ollama", "openai"]
Priority = Literal["high", "normal", "low"]
TenantLimit = Literal["models", "rate", "tokens_per_minute", "concurrency"]
LaneLimit = Literal["max_input_tokens", "concurrency", "timeout"]
GlobalLimit = Literal[
    "max_input_tokens",
    "max_output_tokens",
    "max_batch_tokens",
    "request_timeout",
    "global_concurrency",
    "per_user_concurrency",
    "per_user_rate",
    "per_session_turns",
]


class Admin(Section):
    listen: Listen = Address("127.0.0.1", 8081)
    """The admin port's address."""
    token: Secret | None = Field(default=None, repr=False)
    """Guards the admin port. If absent, `serve` makes one in the state folder."""
    read_token: Secret | None = Field(default=None, repr=False)
    """A second token, which may read and change nothing."""
    allow_unauthenticated: bool = False
    """Let anyone who reaches a non-loopback admin address read it without the token."""


class ServerTls(Section):
    cert: Path
    """PEM certificate chain."""
    key: Path
    """PEM private key, unencrypted."""


class Cors(Section):
    origins: list[Name] = []
    """Web origins that may call the gateway, such as `https://app.example`, or `*`."""
    max_age: Seconds = 600
    """How long a browser may remember a preflight."""


class Headers(Section):
    user: HeaderName = "x-backstay-user"
    """The header that names the user. The body's `user` is read if it is absent."""
    session: HeaderName = "x-backstay-session"
    """The header that names the conversation."""


class ReplicaTls(Section):
    ca: Path | None = None
    """PEM bundle to trust in place of the system's."""
    cert: Path | None = None
    """PEM client certificate, for mutual TLS."""
    key: Path | None = None
    """The client certificate's key, if it is in a file of its own."""
    verify: bool = True
    """Check the replica's certificate and name."""


class Replica(Section):
    url: Url
    """The engine's base URL. A trailing `/` or `/v1` is fine."""
    name: Name | None = None
    """Shown in status, metrics and `x-backstay-replica`. By default the URL less its scheme."""
    engine: EngineName | None = None
    """Detected if absent."""
    api_key: Secret | None = Field(default=None, repr=False)
    """Sent to this replica as a bearer token."""
    tls: ReplicaTls = ReplicaTls()
    models: list[Name] | None = None
    """Serve only these, and expect them while the replica is down. Discovered if absent."""
    context_tokens: Count | None = None
    """The context length. Discovered if absent."""
    max_concurrency: Count | None = None
    """Requests at once. Reported by the engine or learned if absent."""
    max_batch_tokens: Count | None = None
    """Tokens in flight, in place of `limits.max_batch_tokens` and of its KV memory's size."""
    pool: Name = "default"
    """The pool that lanes choose it by."""
    version: Name | None = None
    """The version of its model. Traffic is split by it, and a stream resumes only within it."""
    node: Name | None = None
    """Its machine. Replicas on one node may fail together."""
    zone: Name | None = None
    """Its site. Replicas in one zone may fail together."""
    region: Name | None = None
    """Its group of zones, which may fail together."""
    gpus: Gpus = []
    """Its GPUs' UUIDs or indices, or how many it has. Cost assumes one if absent."""
    gpu_hour: Exact | None = None
    """The price of one of its GPUs for an hour, in place of `costs.gpu_hour`."""
    tokens_per_second: Throughput | None = None
    """The output tokens that it makes when full, for planning. Measured if absent."""
    cold_standby: bool = False
    """It must be started before it can serve, so a plan counts none of its capacity."""

    @property
    def label(self) -> str:
        parts = urlsplit(self.url)
        return self.name or parts.netloc + parts.path


class Fallback(Section):
    model: Name | None = None
    """Another model to answer when no replica of this one can."""
    message: str | None = Field(default=None, min_length=1, max_length=4096)
    """A fixed answer for when no model can."""


class Version(Section):
    name: Name
    """A `version` that replicas have."""
    weight: Weight
    """Its share of the model's traffic, against the other weights. With 0 it is a standby."""


class Model(Section):
    aliases: list[Name] = []
    """Other names that callers may ask for."""
    tokenizer: str | None = None
    """A folder or Hugging Face name with `tokenizer.json`. If absent the engine counts."""
    image_tokens: Count = 1024
    """What one picture, sound or file in a prompt counts as."""
    fallback: Fallback | None = None
    versions: list[Version] = []


class Location(Section):
    zone: Name | None = None
    """The gateway's own zone, whose replicas it prefers."""
    region: Name | None = None
    """The gateway's own region, which it prefers next. By default that of its zone."""
    far_share: float = Field(default=0.05, gt=0, le=0.5)
    """The share of requests that the other zones get between them while the near one has room."""


class Rate(Section):
    per_second: Amount
    """Requests a second."""
    burst: Count | None = None
    """The bucket's capacity. By default one second's worth, and at least 1."""


class Tenant(Section):
    keys: list[Secret] = Field(min_length=1, repr=False)
    """API keys, plain or as `sha256:HEX`."""
    models: list[Name] | None = None
    """The models and aliases that it may use. All, if absent."""
    priority: Priority = "normal"
    """Its place in a lane's queue."""
    rate: Rate | None = None
    tokens_per_minute: Count | None = None
    """Input and output tokens together."""
    concurrency: Count | None = None
    """Requests queued or running."""
    provisioned: Provisioned | None = None
    hold: Literal["nothing", "tool_calls", "unsafe"] = "tool_calls"
    """What a stream holds until it is whole. `unsafe` adds answers that cannot be continued."""
    observe: list[TenantLimit] | bool = False
    """Limits of this tenant to count but not enforce, or `true` for all."""


class Limits(Section):
    max_input_tokens: Count | None = None
    """A longer prompt gets 413. The context length always applies."""
    max_output_tokens: Count | None = None
    """Clamps `max_tokens`, and the reply says so in a header."""
    max_batch_tokens: Count | None = None
    """Tokens in flight on one replica. Its KV memory always applies."""
    request_timeout: Seconds = 7200
    """From arrival to the last token."""
    global_concurrency: Count | None = None
    """Requests running on all replicas. The rest wait in their lanes."""
    per_user_concurrency: Count | None = None
    """One user's requests, queued or running."""
    per_user_rate: Rate | None = None
    per_session_turns: Count | None = None
    """Requests in one conversation."""
    observe: list[GlobalLimit] | bool = False
    """Limits above to count but not enforce, or `true` for all."""
    max_body_size: Bytes = 32 * 2**20
    """One request's body."""
    body_memory: Bytes = 512 * 2**20
    """All request bodies held at once."""
    max_connections: Count = 16384
    """Callers' open connections."""
    upload_timeout: Seconds = 10
    """The longest pause while a request arrives."""
    idle_timeout: Seconds = 75
    """How long a caller's connection stays open between requests."""
    slow_reader_timeout: Seconds = 60
    """How long a caller may read nothing of a waiting answer."""


class Lane(Section):
    name: Name
    """Shown in status, metrics and errors."""
    max_input_tokens: Count | None = None
    """The longest prompt that it takes. One lane may leave it out, and takes the rest."""
    concurrency: Count | None = None
    """Its requests running at once."""
    queue: int = Field(default=256, ge=0)
    """Its requests waiting."""
    timeout: Seconds | None = None
    """From arrival to the last token."""
    pool: Name | None = None
    """Use only this pool's replicas. By default, those of every pool that no lane names."""
    observe: list[LaneLimit] | bool = False
    """Limits of this lane to count but not enforce, or `true` for all."""


class Retry(Section):
    attempts: Count = Field(default=3, le=10)
    """Attempts in a row that deliver nothing, the first included."""
    budget: float = Field(default=0.2, ge=0, le=10)
    """Retries allowed for each request served."""
    min_per_second: float = Field(default=5, ge=0, allow_inf_nan=False)
    """Retries allowed however little traffic there is."""


class Failover(Section):
    resume: bool = True
    """Finish a stream that breaks on another replica."""
    stall_timeout: Seconds = 10
    """How long a replica may make no token at all before its requests are moved."""
    max_remembered: Bytes = 2**20
    """The text kept or held back for one stream. Past it, the stream flows on unprotected."""


class Ejection(Section):
    enabled: bool = True
    """Take out a replica that is much slower than its peers."""
    factor: float = Field(default=3, ge=1.5, le=1000)
    """How many times slower than its peers, at like load, is too slow."""
    wait: Seconds = 10
    """How long it stays out before it is probed. Each relapse doubles this."""
    slow_start: Seconds = 10
    """How long it takes to get its full share back."""


class Hedging(Section):
    enabled: bool = True
    """Also send a request to a second replica when its first token is late."""
    percentile: float = Field(default=98, ge=50, lt=100)
    """Late is past this percentile of prompts of its size."""
    median_factor: float = Field(default=2, ge=1, le=1000)
    """Late is also past this many times their median."""
    budget: float = Field(default=0.05, ge=0, le=1)
    """Hedges allowed for each request."""


class Breaker(Section):
    threshold: Count = 5
    """Consecutive failed requests that open a replica's breaker."""
    cooldown: Seconds = 5
    """The wait before one request probes it."""


class Canary(Section):
    enabled: bool = True
    """Check that replicas answer rightly, and take out one that does not."""
    interval: Seconds = 30
    """How often each replica is sent a canary."""


class Retention(Section):
    keep_requests: Seconds = 35 * 86400
    """How long each request's own record is kept."""
    keep_totals: Seconds = 400 * 86400
    """How long totals are kept. No report can look further back."""
    max_size: Bytes = 4 * 2**30
    """Past this, the oldest requests' records go early. Totals stay."""


class Config(Section):
    listen: Listen = Address("127.0.0.1", 8080)
    """The gateway's address."""
    allow_unauthenticated: bool = False
    """Listen on a non-loopback address although no tenant has keys."""
    allowed_hosts: list[Name] = []
    """Host names, besides `localhost` and IP addresses, for a loopback port that needs no key."""
    state: Path = Path("backstay-state")
    """The folder for the journal, the admin token and the secret."""
    poll_interval: Seconds = 1
    """How often each replica is asked for its readiness and load."""
    shutdown_grace: Seconds = 60
    """How long a stop waits for open requests."""
    priority_ageing: Seconds = 3
    """Each such wait in a queue lifts a request by one priority."""
    admin: Admin = Admin()
    tls: ServerTls | None = None
    cors: Cors = Cors()
    headers: Headers = Headers()
    replicas: list[Replica] = Field(min_length=1)
    location: Location = Location()
    models: dict[Name, Model] = {}
    tenants: dict[Name, Tenant] = {}
    limits: Limits = Limits()
    lanes: list[Lane] = []
    retry: Retry = Retry()
    failover: Failover = Failover()
    ejection: Ejection = Ejection()
    hedging: Hedging = Hedging()
    breaker: Breaker = Breaker()
    canary: Canary = Canary()
    ledger: Retention = Retention()
    slos: list[Objective] = []
    alerts: Alerts = Alerts()
    telemetry: Telemetry = Telemetry()
    costs: Costs = Costs()
    feedback: Feedback = Feedback()
    planning: Planning = Planning()
    drills: Drills = Drills()
