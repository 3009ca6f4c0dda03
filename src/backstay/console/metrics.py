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
from backstay.console.tally import Histograms, Labels, Tally
from backstay.records.advice import DRAIN
from backstay.records.canary import CanaryState
from backstay.records.problem import Problem
from backstay.records.status import (
    BreakerState,
    DomainStatus,
    GatewayStatus,
    LaneStatus,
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


@dataclass(frozen=True)
class Scrape:
    """A prometheus-client collector for one moment."""

    tally: Tally | None
    gateway: GatewayStatus | None
    damaged: int
    more: Sequence[Metric] = ()

    def collect(self) -> Iterator[Metric]:
        yield _gauge("build_info", "The version of Backstay.", ["version"], [((__version__,), 1)])
        up = self.gateway is not None
        yield _gauge("gateway_up", "1 if the gateway process answers.", [], [((), up)])
        if self.gateway:
            yield from _live(self.gateway)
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
    requests = {labels: row.requests for labels, row in tally.rows.items()}
    inputs, outputs = Counter[Labels](), Counter[Labels]()
    for labels, row in tally.rows.items():
        if row.input_tokens or row.output_tokens:
            inputs[labels[:2]] += row.input_tokens
            outputs[labels[:2]] += row.output_tokens
    by = ["tenant", "model", "lane", "outcome", "reason"]
    yield _counter("requests", "Requests that have ended.", by, requests)
    yield _counter("input_tokens", "Prompt tokens sent to a replica.", by[:2], inputs)
    yield _counter("output_tokens", "Tokens generated.", by[:2], outputs)
    yield _counter("attempts", "Attempts on replicas.", ["replica", "verdict"], tally.attempts)
    about = "Requests that an observe-only limit would have acted on."
    yield _counter("observed", about, ["limit", "tenant"], tally.observed)
    yield _histogram("backstay_queue_seconds", "Time in a lane's queue.", ["lane"], tally.queue)
    yield _histogram(
        "backstay_prompt_tokens", "Prompt sizes, refused ones included.", ["model"], tally.prompt
    )
    yield _histogram(
        "gen_ai_server_time_to_first_token_seconds",
        "From arrival to the first token, for good streams.",
        ["gen_ai_request_model", "lane"],
        tally.first_token,
    )
    yield _histogram(
        "gen_ai_server_request_duration_seconds",
        "From arrival to the end of the reply.",
        ["gen_ai_request_model", "lane", "error_type"],
        tally.duration,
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


def _histogram(name: str, about: str, by: list[str], histograms: Histograms) -> Metric:
    family = HistogramMetricFamily(name, about, labels=by)
    for labels, histogram in histograms.by_labels.items():
        if any(histogram.counts):
            bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric(labels, buckets, histogram.sum)
    return family
