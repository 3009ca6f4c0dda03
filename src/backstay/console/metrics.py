"""Turns the tally and the gateway's status into Prometheus metrics. Unknown values are left out."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from backstay import __version__
from backstay.config.telemetry import Telemetry
from backstay.console.tally import PROVIDER, Histograms, Labels, Row, Tally
from backstay.policy.scaling import desired_replicas
from backstay.records.advice import DRAIN
from backstay.records.canary import CanaryState
from backstay.records.problem import Problem
from backstay.records.status import (
    BreakerState,
    DomainStatus,
    GatewayStatus,
    LaneStatus,
    ModelDemand,
    ReplicaStatus,
    VersionStatus,
)

COLLECT_S = 4.0  # Prometheus gives up on the whole scrape after 10 s

_log = logging.getLogger("backstay.control")

_GATEWAY: list[tuple[str, str, Callable[[GatewayStatus], float | None]]] = [
    ("ready", "1 if a replica can serve and the gateway is not stopping.", lambda g: g.ready),
    ("start_time_seconds", "When the gateway process started.", lambda g: g.started_s),
    ("connections", "Callers' open connections.", lambda g: g.connections),
    ("requests_in_flight", "Requests queued or running.", lambda g: g.requests_in_flight),
    ("body_bytes", "Request bodies held in memory.", lambda g: g.body_bytes),
    ("records_lost", "Records that this process could not journal.", lambda g: g.records_lost),
]
_REPLICA: list[tuple[str, str, Callable[[ReplicaStatus], float | None]]] = [
    (
        "ready",
        "1 if the replica answers that it is ready.",
        lambda r: None if r.state == "unknown" else r.state == "ready",
    ),
    ("requests_in_flight", "Requests that the gateway has on it.", lambda r: r.requests_in_flight),
    ("max_concurrency", "Requests that it may have at once.", lambda r: r.max_concurrency),
    ("tokens_in_flight", "Tokens that the gateway has on it.", lambda r: r.tokens_in_flight),
    ("max_batch_tokens", "Tokens that it may have at once.", lambda r: r.max_batch_tokens),
    ("engine_running", "Requests running, as the engine reports.", lambda r: r.load.running),
    ("engine_waiting", "Requests waiting, as the engine reports.", lambda r: r.load.waiting),
    ("engine_kv_use_ratio", "KV memory in use, as the engine reports.", lambda r: r.load.kv_use),
]
_LANE: list[tuple[str, str, Callable[[LaneStatus], float | None]]] = [
    ("running", "The lane's requests that are running.", lambda lane: lane.running),
    ("max_running", "The lane's concurrency.", lambda lane: lane.concurrency),
    ("queued", "The lane's requests that are waiting.", lambda lane: lane.queued),
    ("max_queued", "The size of the lane's queue.", lambda lane: lane.queue),
]
_DOMAIN: list[tuple[str, str, Callable[[DomainStatus], float]]] = [
    ("lost", "1 if the node, zone or region is lost.", lambda d: d.is_lost),
    ("replicas", "Its replicas.", lambda d: d.replicas),
    ("replicas_ready", "Its replicas that take requests.", lambda d: d.ready),
    ("requests_in_flight", "Requests that the gateway has on it.", lambda d: d.requests_in_flight),
]
_VERSION: list[tuple[str, str, Callable[[VersionStatus], float]]] = [
    ("share_ratio", "The version's intended share of new sessions.", lambda v: v.share),
    ("replicas_ready", "The version's replicas that take requests.", lambda v: v.ready),
]
_MODEL: list[tuple[str, str, Callable[[ModelDemand], float]]] = [
    ("demand_requests", "The model's requests, queued or running.", lambda m: m.running + m.queued),
    ("queued", "Its requests that wait in the gateway.", lambda m: m.queued),
    ("longest_wait_seconds", "The longest that one has waited.", lambda m: m.longest_wait_s),
    ("replicas_ready", "Its replicas that take requests.", lambda m: len(m.ready)),
]
_TOKENS: list[tuple[str, str, Callable[[Row], int | None]]] = [
    ("input_tokens", "Prompt tokens sent to a replica.", lambda row: row.input_tokens),
    ("output_tokens", "Tokens generated.", lambda row: row.output_tokens),
    ("reasoning_tokens", "Of those, reasoning.", lambda row: row.reasoning_tokens or None),
    (
        "prefix_query_tokens",
        "Prompt tokens of requests whose engine said how many were cached.",
        lambda row: row.cache_known_tokens or None,
    ),
    (
        "prefix_hit_tokens",
        "Prompt tokens that came from a prefix cache.",
        lambda row: row.cached_tokens if row.cache_known_tokens else None,
    ),
]


@dataclass(frozen=True)
class Scrape:
    """A prometheus-client collector for one moment."""

    tally: Tally | None
    gateway: GatewayStatus | None
    damaged: int
    more: Sequence[Metric] = ()
    utilization: float = Telemetry().target_utilization

    def collect(self) -> Iterator[Metric]:
        yield _gauge("build_info", "The version of Backstay.", ["version"], [((__version__,), 1)])
        up = self.gateway is not None
        yield _gauge("gateway_up", "1 if the gateway process answers.", [], [((), up)])
        if self.gateway:
            yield from _live(self.gateway)
            yield from _demand(self.gateway, self.utilization)
            yield from _prefixes(self.gateway)
            yield from _canaries(self.gateway)
            yield from _placement(self.gateway)
        if self.tally:
            yield from _counted(self.tally)
            about = "Torn or corrupt parts of the journal that were skipped."
            yield _counter("journal_damaged", about, [], {(): self.damaged})
        yield from self.more


async def collected(
    collectors: Sequence[Callable[[], Awaitable[Iterable[Metric]]]],
) -> list[Metric]:
    """A collector that fails or hangs costs the scrape only its own families."""

    async def families(collect: Callable[[], Awaitable[Iterable[Metric]]]) -> list[Metric]:
        try:
            async with asyncio.timeout(COLLECT_S):
                return list(await collect())
        except (Problem, TimeoutError):
            return []  # the ledger's trouble, which `status` already tells
        except Exception:
            _log.exception("some metrics could not be collected")
            return []

    return [family for some in await asyncio.gather(*map(families, collectors)) for family in some]


def _live(gateway: GatewayStatus) -> Iterator[Metric]:
    for name, about, of_gateway in _GATEWAY:
        yield _gauge(f"gateway_{name}", about, [], [((), of_gateway(gateway))])
    for name, about, of_replica in _REPLICA:
        values = [((replica.name,), of_replica(replica)) for replica in gateway.replicas]
        yield _gauge(f"replica_{name}", about, ["replica"], values)
    yield _gauge(
        "replica_breaker",
        "1 for the state that the replica's breaker is in.",
        ["replica", "state"],
        [((r.name, s), r.breaker == s) for r in gateway.replicas for s in get_args(BreakerState)],
    )
    yield _gauge(
        "replica_excluded",
        "1 for each source that keeps new requests off the replica.",
        ["replica", "source"],
        [
            ((r.name, source), source in r.exclusions)
            for r in gateway.replicas
            for source in dict.fromkeys([DRAIN, *r.exclusions])
        ],
    )
    for name, about, of_lane in _LANE:
        values = [((lane.name,), of_lane(lane)) for lane in gateway.lanes]
        yield _gauge(f"lane_{name}", about, ["lane"], values)
    yield _gauge(
        "tenant_requests_in_flight",
        "The tenant's requests, queued or running.",
        ["tenant"],
        [((tenant.name,), tenant.requests_in_flight) for tenant in gateway.tenants],
    )


def _demand(gateway: GatewayStatus, utilization: float) -> Iterator[Metric]:
    for name, about, of_model in _MODEL:
        values = [((model.name,), of_model(model)) for model in gateway.models]
        yield _gauge(f"model_{name}", about, ["model"], values)
    desired = desired_replicas(gateway.models, gateway.replicas, utilization)
    about = "Replicas that its demand would fill to the target."
    yield _gauge(
        "model_desired_replicas", about, ["model"], [((m,), n) for m, n in desired.items()]
    )
    running = {r.name: r.load.running for r in gateway.replicas if r.load.running is not None}
    batches = {
        m.name: [running[name] for name in m.ready if name in running] for m in gateway.models
    }
    yield _gauge(
        "model_batch_size",
        "Requests that one of its engines runs at once, on average.",
        ["model"],
        [((name,), sum(sizes) / len(sizes)) for name, sizes in batches.items() if sizes],
    )


def _prefixes(gateway: GatewayStatus) -> Iterator[Metric]:
    queries: dict[Labels, int] = {}
    hits: dict[Labels, int] = {}
    for replica in gateway.replicas:
        load = replica.load
        if load.prefix_query_tokens is not None and load.prefix_hit_tokens is not None:
            queries[replica.name,] = load.prefix_query_tokens
            hits[replica.name,] = load.prefix_hit_tokens
    about = "Tokens that the engine looked for in its prefix cache."
    yield _counter("replica_engine_prefix_query_tokens", about, ["replica"], queries)
    yield _counter("replica_engine_prefix_hit_tokens", "Those that it found.", ["replica"], hits)


def _canaries(gateway: GatewayStatus) -> Iterator[Metric]:
    known = [(replica.name, replica.canary) for replica in gateway.replicas if replica.canary]
    yield _gauge(
        "replica_canary",
        "1 for what the canaries make of the replica.",
        ["replica", "state"],
        [((name, s), c.state == s) for name, c in known for s in get_args(CanaryState)],
    )
    yield _gauge(
        "replica_canary_last_good_time_seconds",
        "When its last good canary was sent.",
        ["replica"],
        [((name,), c.last_good_s) for name, c in known],
    )
    sent: dict[Labels, int] = {(name, "answered"): c.answered for name, c in known}
    sent |= {(name, "unanswered"): c.unanswered for name, c in known}
    yield _counter("canaries", "Canaries that have ended.", ["replica", "result"], sent)
    about = "Times that the replica was taken out for wrong answers."
    yield _counter(
        "canary_quarantines", about, ["replica"], {(n,): c.quarantines for n, c in known}
    )


def _placement(gateway: GatewayStatus) -> Iterator[Metric]:
    domains: dict[Labels, DomainStatus] = {(d.kind, d.name): d for d in gateway.domains}
    by = ["kind", "domain"]
    for name, about, of_domain in _DOMAIN:
        yield _gauge(f"domain_{name}", about, by, [(k, of_domain(d)) for k, d in domains.items()])
    about = "Times that it was lost, other than with a wider domain."
    yield _counter("domain_outages", about, by, {k: d.outages for k, d in domains.items()})
    shed: dict[Labels, int] = {(lane.name,): lane.shed for lane in gateway.lanes}
    yield _counter("lane_shed", "Requests of low priority shed for lost capacity.", ["lane"], shed)
    for name, about, of_version in _VERSION:
        values = [
            ((s.model, v.name or ""), of_version(v)) for s in gateway.splits for v in s.versions
        ]
        yield _gauge(f"version_{name}", about, ["model", "version"], values)
    yield _gauge(
        "model_rolled_back",
        "1 while an operator's rollback is in force.",
        ["model"],
        [((split.model,), split.rolled_back_to is not None) for split in gateway.splits],
    )


def _counted(tally: Tally) -> Iterator[Metric]:
    requests, refusals = Counter[Labels](), Counter[Labels]()
    for labels, row in tally.rows.items():
        requests[labels[:5]] += row.requests
        if row.refusals:
            refusals[labels[0], labels[1], labels[4]] += row.refusals
    by = ["tenant", "model", "lane", "outcome", "reason"]
    yield _counter("requests", "Requests that have ended.", by, requests)
    about = "Requests that got an error and were sent to no replica."
    yield _counter("refusals", about, ["tenant", "model", "reason"], refusals)
    for name, about, of_row in _TOKENS:
        tokens = Counter[Labels]()
        for labels, row in tally.rows.items():
            if (count := of_row(row)) is not None and (row.input_tokens or row.output_tokens):
                tokens[labels[:2]] += count
        yield _counter(name, about, by[:2], tokens)
    about = "Attempts made because the one before ended with this verdict."
    yield _counter("failovers", about, ["model", "verdict"], tally.failovers)
    yield _counter("hedges", "Attempts made beside a slow one.", ["model", "result"], tally.hedges)
    yield _counter("resumes", "Streams that went on in another attempt.", ["model"], tally.resumes)
    yield _counter("attempts", "Attempts on replicas.", ["replica", "verdict"], tally.attempts)
    about = "Requests that an observe-only limit would have acted on."
    yield _counter("observed", about, ["limit", "tenant"], tally.observed)
    yield _histogram("backstay_queue_seconds", "Time in a lane's queue.", ["lane"], tally.queue)
    yield _histogram(
        "backstay_prompt_tokens", "Prompt sizes, refused ones included.", ["model"], tally.prompt
    )
    by = ["gen_ai_provider_name", "gen_ai_operation_name", "gen_ai_request_model", "lane"]
    yield _histogram(
        "gen_ai_server_time_to_first_token_seconds",
        "From arrival to the first token, for good streams.",
        by,
        tally.first_token,
        PROVIDER,
    )
    yield _histogram(
        "gen_ai_server_time_per_output_token_seconds",
        "A good stream's mean time between tokens.",
        by,
        tally.token_gap,
        PROVIDER,
    )
    yield _histogram(
        "gen_ai_server_request_duration_seconds",
        "From arrival to the end of the reply.",
        [*by, "error_type"],
        tally.duration,
        PROVIDER,
    )


def _gauge(
    name: str, about: str, by: list[str], values: Iterable[tuple[Labels, float | None]]
) -> Metric:
    family = GaugeMetricFamily(f"backstay_{name}", about, labels=by)
    for labels, value in values:
        if value is not None:
            family.add_metric(labels, float(value))
    return family


def _counter(name: str, about: str, by: list[str], values: Mapping[Labels, int]) -> Metric:
    family = CounterMetricFamily(f"backstay_{name}", about, labels=by)
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family


def _histogram(name: str, about: str, by: list[str], histograms: Histograms, *first: str) -> Metric:
    family = HistogramMetricFamily(name, about, labels=by)
    for labels, histogram in histograms.by_labels.items():
        if any(histogram.counts):
            bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric((*first, *labels), buckets, histogram.sum)
    return family
