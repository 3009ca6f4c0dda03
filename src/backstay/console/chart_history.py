"""The charts' last day, in memory: fine steps for short windows, and coarse ones for long."""

import math
from collections import Counter
from collections.abc import Callable

from msgspec import Struct

from backstay.console.chart_steps import FLEET, STEP_S, Buckets, Ratio, Step, of_load
from backstay.records.status import GatewayStatus

LONGEST_S = 86400
SPANS_S = {STEP_S: 900, 30: 7200, 300: LONGEST_S}  # how far back steps of each length reach
MOST_MODELS = 32
_SLACK_S = 60
_LEAST_SEEN_S = 0.5  # a rate over less would be noise

Values = list[float | None]


class Series(Struct):
    first_token_p50_s: Values
    first_token_p99_s: Values
    token_gap_p50_s: Values
    token_gap_p99_s: Values
    output_tokens_per_s: Values
    requests_per_s: Values
    bad_per_s: Values
    queued: Values
    batch_size: Values
    kv_use: Values
    prefix_hit_rate: Values


class PromptSizes(Struct):
    at_most_tokens: int
    requests: int  # with more tokens than the entry before has


class PromptLimit(Struct):
    name: str
    tokens: int


class Charts(Struct):
    """Each series has a value for each of `time_s`, which are the steps' starts in Unix time."""

    step_s: int
    time_s: list[int]
    series: Series
    prompt_sizes: list[PromptSizes]
    limits: list[PromptLimit]
    refusals: dict[str, int]


class History:
    def __init__(self) -> None:
        # By model, the step's length and its start.
        self.steps: dict[str, dict[int, dict[int, Step]]] = {FLEET: {s: {} for s in SPANS_S}}
        self._lookups: dict[str, tuple[int, int]] = {}  # each replica's last hits and queries

    def add(self, found: dict[tuple[str, int], Step], now: float) -> None:
        for (model, at_s), step in found.items():
            if model not in self.steps:
                if len(self.steps) > MOST_MODELS:
                    continue
                self.steps[model] = {step_s: {} for step_s in SPANS_S}
            for step_s, kept in self.steps[model].items():
                if _is_kept(from_s := at_s // step_s * step_s, step_s, now):
                    if from_s not in kept:
                        kept[from_s] = Step()
                    kept[from_s].merge(step)

    def note(self, gateway: GatewayStatus, now: float) -> None:
        at_s, lookups = int(now // STEP_S) * STEP_S, self._new_lookups(gateway)
        by_name = {replica.name: replica for replica in gateway.replicas}
        ready = [r for r in gateway.replicas if r.state == "ready" and not r.exclusions]
        found = {(FLEET, at_s): of_load(sum(lane.queued for lane in gateway.lanes), ready, lookups)}
        for model in gateway.models:
            # Adapters that nobody calls must not take the places.
            has_place = model.parent is None and len(self.steps) <= MOST_MODELS
            if has_place or model.name in self.steps:
                ready = [by_name[name] for name in model.ready if name in by_name]
                found[model.name, at_s] = of_load(model.queued, ready, lookups)
        self.add(found, now)

    def prune(self, now: float) -> None:
        for model, tiers in list(self.steps.items()):
            for step_s, kept in tiers.items():
                tiers[step_s] = {s: step for s, step in kept.items() if _is_kept(s, step_s, now)}
            if model != FLEET and not any(tiers.values()):
                del self.steps[model]

    def charts(
        self, model: str, window_s: float, until_s: float, limits: list[PromptLimit]
    ) -> Charts:
        step_s = next(step_s for step_s, span_s in SPANS_S.items() if window_s <= span_s)
        end_s = (int(until_s // step_s) + 1) * step_s
        times_s = list(range(end_s - math.ceil(window_s / step_s) * step_s, end_s, step_s))
        blank, fleet = Step(), self.steps[FLEET][step_s]
        own = self.steps[model][step_s] if model in self.steps else {}
        steps = [own.get(at_s, blank) for at_s in times_s]
        seen_s = [fleet.get(at_s, blank).seen_s * (model in self.steps) for at_s in times_s]
        prompts, refusals = Buckets(), Counter[str]()
        for step in steps:
            prompts.merge(step.prompts)
            refusals.update(step.refusals)
        sizes = [PromptSizes(*pair) for pair in prompts.sizes()]
        series = _series(steps, seen_s)
        return Charts(step_s, times_s, series, sizes, limits, dict(refusals.most_common()))

    def _new_lookups(self, gateway: GatewayStatus) -> dict[str, Ratio]:
        before, self._lookups, found = self._lookups, {}, {}
        for replica in gateway.replicas:
            hits, queries = replica.load.prefix_hit_tokens, replica.load.prefix_query_tokens
            if hits is not None and queries is not None:
                self._lookups[replica.name] = hits, queries
                hits_before, queries_before = before.get(replica.name, (hits, queries))
                if 0 <= hits - hits_before <= queries - queries_before:  # else it has restarted
                    found[replica.name] = Ratio(hits - hits_before, queries - queries_before)
        return found


def _is_kept(from_s: int, step_s: int, now: float) -> bool:
    return now - SPANS_S[step_s] - step_s - _SLACK_S <= from_s <= now + _SLACK_S


def _series(steps: list[Step], seen_s: list[float]) -> Series:
    def each(read: Callable[[Step], float | None]) -> Values:
        return [None if (value := read(step)) is None else round(value, 6) for step in steps]

    def per_second(read: Callable[[Step], int]) -> Values:
        pairs = zip(steps, seen_s, strict=True)
        return [round(read(step) / s, 4) if s >= _LEAST_SEEN_S else None for step, s in pairs]

    return Series(
        first_token_p50_s=each(lambda step: step.first_token.quantile_s(0.5)),
        first_token_p99_s=each(lambda step: step.first_token.quantile_s(0.99)),
        token_gap_p50_s=each(lambda step: step.token_gap.quantile_s(0.5)),
        token_gap_p99_s=each(lambda step: step.token_gap.quantile_s(0.99)),
        output_tokens_per_s=per_second(lambda step: step.output_tokens),
        requests_per_s=per_second(lambda step: step.requests),
        bad_per_s=per_second(lambda step: step.bad),
        queued=each(lambda step: step.queued.value),
        batch_size=each(lambda step: step.batch_size.value),
        kv_use=each(lambda step: step.kv_use.value),
        prefix_hit_rate=each(lambda s: (s.cached if s.cached.whole else s.engine_cached).value),
    )
