"""Splits what was paid for GPUs among what they did, and then among tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import groupby
from typing import get_args

from sqlalchemy import Connection

from backstay.config.costs import Costs
from backstay.ledger.cost import money, tables, window
from backstay.ledger.cost.fleet import Stay
from backstay.ledger.cost.tables import BUSY, LONE_CANARIES, WORK
from backstay.ledger.coverage import Gap
from backstay.records.cost import ModelCost, Part, PerMillion, ReplicaCost, Serving

METHOD = (
    "A replica is paid for while it is in the config. Time in which no attempt ran on it is idle, "
    "and time of which the ledger has no record is unrecorded. The rest is shared among its "
    "attempts by how long each ran. A model's answers are then split among its tokens, where a "
    "cached token counts as {cached:f} and an output token as {output:f} input tokens. All in "
    "adds every other part to the models that the same replica served."
)
_HOUR_MS = 3_600_000

_Work = dict[tuple[str, str], Counter[str]]  # by model and part


class Split:
    """The cost to serve in one window. GPU time counts only within `paid_ms`."""

    def __init__(
        self,
        connection: Connection,
        costs: Costs,
        within: window.Window,
        paid_ms: tuple[int, int],
        gaps: list[Gap],
    ) -> None:
        self.unpriced: set[str] = set()  # each of these is a set of replicas
        self.backdated: set[str] = set()
        self.assumed: set[str] = set()
        self._connection, self._costs, self._window = connection, costs, within
        self._paid_ms = paid_ms
        self._gaps_ms = [(int(gap.from_s * 1000), int(gap.until_s * 1000)) for gap in gaps]
        self._work = cache(self._read_work)
        self._answers: Counter[str] = Counter()  # money is in `money.units`
        self._all_in: Counter[str] = Counter()
        self._tokens: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def serving(self, history: Mapping[str, list[Stay]]) -> Serving:
        replicas, totals = [], Counter[Part]()
        for name, stays in sorted(history.items()):
            if own := [stay for stay in stays if self._length_ms(stay)]:
                parts = self._split_replica(name, own)
                totals.update(parts)
                gpu_ms = sum(Fraction(stay.terms.gpus) * self._length_ms(stay) for stay in own)
                hours = money.decimal(money.units(Fraction(gpu_ms, _HOUR_MS)))
                replicas.append(ReplicaCost(name, hours, _paid(parts), _in_order(parts)))
        attempts = Counter[str]()
        all_work = self._work(self._window.from_s, self._window.until_s)
        for work in all_work.values():
            for (_, part), sums in work.items():
                attempts[part] += sums["attempts"]
        self.unpriced |= all_work.keys() - history.keys()
        costs = self._costs
        return Serving(
            paid=_paid(totals),
            parts=_in_order(totals),
            attempts={part: attempts[part] for part in get_args(Part)[:-2]},
            models=[self._model_cost(model) for model in sorted(self._all_in)],
            unassigned=money.decimal(totals.total() - self._all_in.total()),
            replicas=replicas,
            method=METHOD.format(cached=costs.cached_weight, output=costs.output_weight),
        )

    def _split_replica(self, name: str, stays: list[Stay]) -> Counter[Part]:
        """Its work is cut where its price changes, so each price meets the work of its time."""
        runs = [list(run) for _, run in groupby(stays, lambda stay: stay.terms.per_hour)]
        cuts_s = [window.floor(self._connection, run[0].from_ms / 1000) for run in runs[1:]]
        edges_s = [self._window.from_s, *cuts_s, self._window.until_s]
        parts = Counter[Part]()
        for run, from_s, until_s in zip(runs, edges_s, edges_s[1:], strict=False):
            if (per_hour := run[0].terms.per_hour) is None:
                self.unpriced.add(name)
                continue
            if any(stay.is_backdated for stay in run):
                self.backdated.add(name)
            if any(stay.terms.is_assumed for stay in run):
                self.assumed.add(name)
            work = self._work(from_s, until_s).get(name, {})
            parts.update(self._split_run(run, Fraction(per_hour), work))
        return parts

    def _split_run(self, run: list[Stay], per_hour: Fraction, work: _Work) -> dict[Part, int]:
        paid_ms = sum(map(self._length_ms, run))
        unrecorded_ms = sum(
            _overlap_ms(self._paid_ms, stay[:2], gap) for stay in run for gap in self._gaps_ms
        )
        paid = money.units(per_hour * paid_ms / _HOUR_MS)
        parts = money.apportion(paid, _times_ms(work, paid_ms, unrecorded_ms))
        answers = {model: sums for (model, part), sums in work.items() if part == "answers"}
        times_ms = {model: sums["ms"] for model, sums in answers.items()}
        self._answers.update(money.apportion(parts["answers"], times_ms))
        if not any(times_ms.values()):  # a standby's cost belongs to the models that it held
            times_ms = dict.fromkeys(answers or (m for stay in run for m in stay.terms.models), 1)
        self._all_in.update(money.apportion(paid, times_ms))
        for model, sums in answers.items():
            self._tokens[model].update(sums)
        return parts

    def _model_cost(self, model: str) -> ModelCost:
        input_tokens, cached, output = (self._tokens[model][name] for name in WORK[2:])
        weights = (
            Fraction(1),
            Fraction(self._costs.cached_weight),
            Fraction(self._costs.output_weight),
        )
        weighed = input_tokens - cached + cached * weights[1] + output * weights[2]

        def per_million(cost: int) -> PerMillion | None:
            if not weighed:
                return None
            return PerMillion(*(money.decimal(round(cost * 10**6 * w / weighed)) for w in weights))

        answers, all_in = self._answers[model], self._all_in[model]
        return ModelCost(
            model,
            input_tokens,
            cached,
            output,
            money.decimal(answers),
            money.decimal(all_in),
            per_million(answers),
            per_million(all_in),
        )

    def _length_ms(self, stay: Stay) -> int:
        return _overlap_ms(self._paid_ms, stay[:2])

    def _read_work(self, from_s: int, until_s: int) -> dict[str, _Work]:
        found: dict[str, _Work] = {}
        rows = tables.sums_in(self._connection, tables.work, from_s, until_s)
        for replica, model, part, *sums in rows:
            own = found.setdefault(replica, {}).setdefault((model, part), Counter())
            own.update(dict(zip(WORK, sums, strict=True)))
        return found


def _times_ms(work: _Work, paid_ms: int, unrecorded_ms: int) -> dict[Part, Fraction | int]:
    """They add up to `paid_ms`."""
    ran_ms = Counter[str]()
    for (_, part), sums in work.items():
        ran_ms[part] += sums["ms"]
    busy_ms = min(ran_ms.pop(BUSY, 0), paid_ms)
    alone_ms = min(ran_ms.pop(LONE_CANARIES, 0), paid_ms - busy_ms)
    unrecorded_ms = min(unrecorded_ms, paid_ms - busy_ms - alone_ms)
    times_ms: dict[Part, Fraction | int] = {
        part: Fraction(busy_ms * ran_ms[part], ran_ms.total() or 1) for part in get_args(Part)
    }
    times_ms["canaries"] += alone_ms
    times_ms["unrecorded"] = unrecorded_ms
    times_ms["idle"] = paid_ms - sum(times_ms.values())
    return times_ms


def _overlap_ms(*stretches: Iterable[int]) -> int:
    froms_ms, untils_ms = zip(*stretches, strict=True)
    return max(0, int(min(untils_ms) - max(froms_ms)))


def _paid(parts: Counter[Part]) -> Decimal | None:
    return money.decimal(parts.total()) if parts else None


def _in_order(parts: Counter[Part]) -> dict[Part, Decimal]:
    return {part: money.decimal(parts[part]) for part in get_args(Part) if parts}
