"""Measures the pace that sizes each promise's room, and writes the promise on its records."""

from collections.abc import Callable
from statistics import median_low
from time import monotonic
from typing import TYPE_CHECKING

from backstay.gateway.paces import PaceReader
from backstay.policy.promise import Promise
from backstay.policy.replica import Replica
from backstay.records.request import RequestRecord

if TYPE_CHECKING:
    from backstay.gateway.traffic import Traffic

_WARNING = "provisioned:"  # begins its keys in `Traffic.warnings`


class Promises:
    def __init__(self, traffic: "Traffic", record: Callable[[RequestRecord], None]) -> None:
        self._traffic, self._record = traffic, record
        self._room = traffic.scheduler.kept
        self._readers: dict[Replica, PaceReader] = {}
        self._planned: dict[Replica, object] = {}  # what the plan took each to be
        self._read_s = 0.0

    def reconfigure(self, now: float) -> None:
        """A fleet with no promise records as if this were not here (benchmarks/cost)."""
        traffic = self._traffic
        traffic.scheduler.promise(traffic.config, now)
        traffic.record = self._note if self._room.promises else self._record
        self._readers.clear()
        self._planned.clear()
        self._warn()

    def note_poll(self, replica: Replica) -> None:
        """A flood may come before the next sweep."""
        if self._room.promises:
            facts = replica.is_in_service, replica.capacity.slots, tuple(replica.models)
            if self._planned.get(replica) != facts:
                self._planned[replica] = facts
                self._room.plan()

    def sweep(self, now: float) -> None:
        if not self._room.promises:
            return
        paces, models = self._read_paces(now), self._traffic.scheduler.catalog.models
        for promise in self._room.promises.values():
            bases = {models[name].parent or name for name in promise.models if name in models}
            slowest = min((median_low(paces[name]) for name in bases & paces.keys()), default=None)
            promise.measure(slowest, now)
        self._room.plan()
        if self._traffic.scheduler.waiting:
            self._traffic.dispatch()
            self._room.note_waiting()
        self._warn()

    def _read_paces(self, now: float) -> dict[str, list[float]]:
        """Tokens a second of one stream, on each of a model's replicas that has a fresh reading."""
        links, found = self._traffic.fleet.links, dict[str, list[float]]()
        self._readers = {r: self._readers.get(r) or PaceReader(now) for r in links}
        for replica, link in links.items():
            is_fresh = link.finished is not None and link.finished.ended_s > self._read_s
            for pace in self._readers[replica].read(link, now):
                if replica.is_in_service and pace.is_sure and (is_fresh or pace.measure != "calls"):
                    found.setdefault(pace.model, []).append(1 / pace.s_per_token)
                    break
        self._read_s = now
        return found

    def _note(self, record: RequestRecord) -> None:
        promise = self._room.promises.get(record.tenant)
        if promise is not None and self._covers(promise, record.model):
            record.promised = promise.in_force(monotonic() - record.duration_s)
            own = self._traffic.config.tenants.get(record.tenant)
            record.promised_per_stream = (
                own.provisioned.per_stream if own and own.provisioned else 0
            )
            if record.outcome == "good" and record.output_tokens:
                promise.note_answer(record.output_tokens, record.duration_s - record.queue_s)
        self._record(record)

    def _covers(self, promise: Promise, model: str) -> bool:
        """An outage may hide the model from the catalog, or come before the body is read."""
        named = self._named(promise)
        return not (named and model) or model in promise.models or model == named

    def _named(self, promise: Promise) -> str:
        own = self._traffic.config.tenants[promise.tenant].provisioned
        return (self._traffic.known_name(own.model) or own.model) if own and own.model else ""

    def _warn(self) -> None:
        warnings = self._traffic.warnings
        for key in [key for key in warnings if key.startswith(_WARNING)]:
            del warnings[key]
        for name, promise in self._room.promises.items():
            if trouble := self._trouble(promise):
                warnings[_WARNING + name] = (
                    f"tenant {name!r} is promised {promise.tokens_per_s:g} tokens a second, "
                    f"but {trouble}"
                )

    def _trouble(self, promise: Promise) -> str:
        models = self._traffic.scheduler.catalog.models
        if models and not promise.models:
            return "no replica serves its model; check its provisioned.model and its models"
        replicas = [r for name in promise.models if name in models for r in models[name].replicas]
        learning = [r for r in replicas if r.is_in_service and r.capacity.source == "learned"]
        if learning:
            return (
                f"replica {learning[0].name!r} learns its capacity by filling up, which can take "
                "the room kept there; set its max_concurrency"
            )
        if promise.tenant in self._room.short and promise.is_measured:
            return (
                f"that takes {promise.wanted} requests at once at {promise.pace:.3g} tokens a "
                "second each, which is more than can be kept; add replicas, raise the "
                "concurrency limits or promise less"
            )
        return ""
