"""Prices charged tokens, each at the price of the day on which its request ended."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection

from backstay.config.costs import Costs, parse_zone
from backstay.ledger.cost import money, sessions, tables
from backstay.ledger.cost.window import Window, midnight_s
from backstay.records.cost import Charge

METHOD = (
    "A request is charged if a model answered it, or was answering when its caller left. A "
    "fallback model's answer has that model's price. Refusals, failures, retries, hedges and "
    "canaries are not charged. Reasoning tokens are output."
)
CACHING_METHOD = (
    "Saved is cached tokens at the input price less the cached price. Could save prices in the "
    "same way the input that was not cached although its session had sent a prompt as long "
    "earlier that day; prompts are not kept, so it takes each to extend the last. At most prices "
    "all input that was not cached."
)
# Enough for a tenth of the finest price, for one token. All sums are whole numbers of these.
_PLACES = 16


class Key(NamedTuple):
    day: str | None = None
    tenant: str | None = None
    model: str | None = None
    session: str | None = None


Sums = dict[Key, Counter[str]]


class PriceList:
    def __init__(self, costs: Costs) -> None:
        zone = parse_zone(costs.time_zone)
        self._prices: defaultdict[str, list[tuple[int, int, int, int]]] = defaultdict(list)
        for price in costs.prices:
            since_s = midnight_s(price.since, zone) if price.since else -(2**62)
            fresh = _per_token(price.input)
            cached = fresh // 10 if price.cached is None else _per_token(price.cached)
            self._prices[price.model].append((since_s, fresh, cached, _per_token(price.output)))
        for own in self._prices.values():
            own.sort()
        self._changes_s = sorted({price[0] for own in self._prices.values() for price in own})

    def stretches(self, from_s: int, until_s: int) -> Iterator[tuple[int, int]]:
        """Within each, no price changes."""
        return pairwise([from_s, *(s for s in self._changes_s if from_s < s < until_s), until_s])

    def priced(self, model: str, at_s: int, usage: Sequence[int]) -> dict[str, int]:
        sums = dict(zip(tables.USAGE, usage, strict=True))
        own = self._prices.get(model, [])
        if not (place := bisect_right(own, at_s, key=itemgetter(0))):
            return sums | {"unpriced_requests": sums["requests"]}
        _, fresh, cached, output = own[place - 1]
        hits, misses = sums["cached_tokens"], sums["input_tokens"] - sums["cached_tokens"]
        return sums | {
            "charge": misses * fresh + hits * cached + sums["output_tokens"] * output,
            "saved": hits * (fresh - cached),
            "could_save": sums["missed_tokens"] * (fresh - cached),
            "could_save_at_most": misses * (fresh - cached),
        }


def _per_token(per_million: Decimal) -> int:
    numerator, denominator = per_million.as_integer_ratio()
    return int(numerator * 10 ** (_PLACES - 6) // denominator)


def by_day(connection: Connection, prices: PriceList, window: Window, tenant: str | None) -> Sums:
    """By day, tenant and model."""
    found: Sums = defaultdict(Counter)
    where = [] if tenant is None else [tables.usage.c.tenant == tenant]
    for day, *edges_s in window.days():
        for from_s, until_s in prices.stretches(*edges_s):
            rows = tables.sums_in(connection, tables.usage, from_s, until_s, *where)
            for own, model, *usage in rows:
                found[Key(str(day), own, model)].update(prices.priced(model, from_s, usage))
    return found


def by_session(
    connection: Connection, prices: PriceList, edges_s: tuple[int, int], names: Collection[str]
) -> Sums:
    found: Sums = defaultdict(Counter)
    for key, sums in _of_sessions(connection, prices, edges_s, names):
        found[key._replace(model=None)].update(sums)
    return found


def sessions_by_day(
    connection: Connection,
    prices: PriceList,
    window: Window,
    tenant: str | None,
    names: Collection[str],
) -> Sums:
    """As `by_day`, for these sessions alone."""
    found: Sums = defaultdict(Counter)
    for day, from_s, until_s in window.days():
        for key, sums in _of_sessions(connection, prices, (from_s, until_s), names):
            if tenant in (None, key.tenant):
                found[Key(str(day), key.tenant, key.model)].update(sums)
    return found


def _of_sessions(
    connection: Connection, prices: PriceList, edges_s: tuple[int, int], names: Collection[str]
) -> Iterator[tuple[Key, dict[str, int]]]:
    for from_s, until_s in prices.stretches(*edges_s):
        for session, tenant, model, *usage in sessions.sums_in(connection, names, from_s, until_s):
            yield Key(None, tenant, model, session), prices.priced(model, from_s, usage)


def regrouped(sums: Sums, by: str) -> Sums:
    found: Sums = defaultdict(Counter)
    for key, own in sums.items():
        found[Key(**{by: getattr(key, by)})].update(own)
    return found


def in_order(sums: Sums) -> list[Charge]:
    return [charge(key, sums[key]) for key in sorted(sums)]


def dearest_first(sums: Sums) -> list[Charge]:
    """With no price, the most tokens come first."""

    def weight(key: Key) -> tuple[int, int]:
        return sums[key]["charge"], sums[key]["input_tokens"] + sums[key]["output_tokens"]

    return [charge(key, sums[key]) for key in sorted(sorted(sums), key=weight, reverse=True)]


def charge(key: Key, sums: Counter[str]) -> Charge:
    requests = sums["requests"]
    is_priced = not requests or sums["unpriced_requests"] < requests
    knows_cache = not requests or sums["cache_unknown_requests"] < requests

    def amount(name: str, is_known: bool = True) -> Decimal | None:
        return money.decimal(sums[name], _PLACES) if is_priced and is_known else None

    return Charge(
        *key,
        requests=requests,
        input_tokens=sums["input_tokens"],
        cached_tokens=sums["cached_tokens"] if knows_cache else None,
        output_tokens=sums["output_tokens"],
        charge=amount("charge"),
        saved=amount("saved", knows_cache),
        could_save=amount("could_save", sums["session_requests"] > 0),
        could_save_at_most=amount("could_save_at_most"),
        unpriced_requests=sums["unpriced_requests"],
        estimated_requests=sums["estimated_requests"],
        cache_unknown_requests=sums["cache_unknown_requests"],
    )
