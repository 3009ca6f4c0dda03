"""Adds batches of request records up into plain counts, under a bounded number of label sets."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from backstay.console.report import Totals
from backstay.records.attempts import steps
from backstay.records.request import RequestRecord
from backstay.records.verdict import Verdict

MAX_SERIES = 5000  # for each counter
MAX_HISTOGRAMS = 200  # for each histogram, since one is some twenty series
MAX_REASONS = 64
OTHER = "(other)"
PROVIDER = "backstay"
_OPERATIONS = {"completions": "text_completion", "responses": "chat", "messages": "chat"}

# OpenTelemetry's bounds for its three measures, continued for long answers and quick tokens.
_UNDER_A_SECOND = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75)
FIRST_TOKEN_S = (*_UNDER_A_SECOND, 1.0, 2.5, 5.0, 7.5, 10.0, 30.0, 60.0, 300.0)
TOKEN_GAP_S = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5)
DURATION_S = tuple(0.01 * 2**power for power in range(18))
QUEUE_S = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
PROMPT_TOKENS = tuple(float(2**power) for power in range(4, 21))

Labels = tuple[str, ...]


def operation(api: str) -> str:
    """OpenTelemetry's name for it, where it has one."""
    return _OPERATIONS.get(api, api)


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is beyond every bound
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Histograms:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self.by_labels: dict[Labels, Histogram] = {}

    def of(self, *labels: str) -> Histogram:
        if labels not in self.by_labels and len(self.by_labels) >= MAX_HISTOGRAMS:
            labels = (OTHER,) * len(labels)
        return self.by_labels.setdefault(labels, Histogram(self._bounds))


@dataclass(slots=True)
class Row:
    """The requests of one tenant, model, lane, outcome, reason and API, and their histograms."""

    queue: Histogram
    first_token: Histogram
    token_gap: Histogram
    duration: Histogram
    prompt: Histogram
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    refusals: int = 0
    cached_tokens: int = 0
    cache_known_tokens: int = 0  # the input of requests whose engine said how much was cached
    reasoning_tokens: int = 0


class Tally:
    def __init__(self) -> None:
        self.rows: dict[Labels, Row] = {}  # by tenant, model, lane, outcome, reason and API
        self.attempts: Counter[Labels] = Counter()  # by replica and verdict
        self.observed: Counter[Labels] = Counter()  # by limit and tenant
        self.failovers: Counter[Labels] = Counter()  # by model and the verdict that led to it
        self.hedges: Counter[Labels] = Counter()  # by model and result
        self.resumes: Counter[Labels] = Counter()  # by model
        self.queue = Histograms(QUEUE_S)  # by lane
        self.first_token = Histograms(FIRST_TOKEN_S)  # by operation, model and lane
        self.token_gap = Histograms(TOKEN_GAP_S)  # likewise
        self.duration = Histograms(DURATION_S)  # by operation, model, lane and reason
        self.prompt = Histograms(PROMPT_TOKENS)  # by model
        self._reasons = {""}

    def add(self, batch: list[RequestRecord]) -> None:
        rows = self.rows
        for record in batch:
            labels = (
                record.tenant, record.model, record.lane, record.outcome, record.reason, record.api,
            )  # fmt: skip
            row = rows.get(labels) or self._new_row(*labels)
            row.requests += 1
            row.duration.add(record.duration_s)
            if record.input_tokens:
                row.prompt.add(record.input_tokens)
            if record.attempts or record.queue_s:  # a refusal at the door was never in a queue
                row.queue.add(record.queue_s)
            if record.attempts:
                row.input_tokens += record.input_tokens
                row.output_tokens += record.output_tokens
                if record.cached_tokens is not None:
                    row.cached_tokens += record.cached_tokens
                    row.cache_known_tokens += record.input_tokens
                if record.reasoning_tokens:
                    row.reasoning_tokens += record.reasoning_tokens
                if len(record.attempts) > 1:
                    self._add_later_attempts(record)
            elif record.status >= 400 and record.status != 499:
                row.refusals += 1
            if record.first_token_s is not None and record.outcome == "good":
                row.first_token.add(record.first_token_s)
                if (gap_s := record.token_gap_s) is not None:
                    row.token_gap.add(gap_s)
        _count(self.attempts, [(a.replica, a.verdict) for r in batch for a in r.attempts])
        _count(self.observed, [(limit, r.tenant) for r in batch for limit in r.observed])

    def totals(self) -> Totals:
        outcomes, reasons, tenants = Counter[str](), Counter[str](), Counter[str]()
        for (tenant, _, _, outcome, reason, _), row in self.rows.items():
            outcomes[outcome] += row.requests
            if reason:
                reasons[reason] += row.requests
            if tenant:
                tenants[tenant] += row.requests
        return Totals(
            requests=outcomes.total(),
            by_outcome=dict(outcomes.most_common()),
            by_reason=dict(reasons.most_common()),
            by_tenant=dict(tenants.most_common()),
            input_tokens=sum(row.input_tokens for row in self.rows.values()),
            output_tokens=sum(row.output_tokens for row in self.rows.values()),
        )

    def _add_later_attempts(self, record: RequestRecord) -> None:
        was_outrun = any(attempt.verdict is Verdict.OUTRUN for attempt in record.attempts)
        for step in steps(record):
            if step.after is not None:
                _count(self.failovers, [(record.model, step.after)])
            elif step.role == "hedge":
                verdict = step.attempt.verdict
                has_won = verdict is not Verdict.OUTRUN if was_outrun else verdict is Verdict.OK
                _count(self.hedges, [(record.model, "won" if has_won else "lost")])
        if record.resumes:
            _count(self.resumes, [(record.model,)] * record.resumes)

    def _new_row(
        self, tenant: str, model: str, lane: str, outcome: str, reason: str, api: str
    ) -> Row:
        if len(self._reasons) < MAX_REASONS:
            self._reasons.add(reason)
        if reason not in self._reasons:
            reason = OTHER
        if len(self.rows) >= MAX_SERIES:
            tenant = model = lane = api = OTHER
        labels = (tenant, model, lane, outcome, reason, api)
        if labels not in self.rows:
            self.rows[labels] = Row(
                queue=self.queue.of(lane),
                first_token=self.first_token.of(operation(api), model, lane),
                token_gap=self.token_gap.of(operation(api), model, lane),
                duration=self.duration.of(operation(api), model, lane, reason),
                prompt=self.prompt.of(model),
            )
        return self.rows[labels]


def _count(counter: Counter[Labels], seen: Iterable[Labels]) -> None:
    for labels, times in Counter(seen).items():
        fits = labels in counter or len(counter) < MAX_SERIES
        counter[labels if fits else (OTHER,) * len(labels)] += times
