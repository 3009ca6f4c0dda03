"""Puts a window's cost report together, and says what in it is not known."""

from collections import Counter
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from backstay.config.costs import Costs
from backstay.config.schema import Config
from backstay.ledger import coverage, marks, settings, totals
from backstay.ledger.cost import charges, fleet, sessions
from backstay.ledger.cost.charges import Key, PriceList
from backstay.ledger.cost.serving import Split
from backstay.ledger.cost.window import Asked, Window, resolve
from backstay.ledger.tables import DAY_S, QUARTER_S
from backstay.records.cost import Charges, CostGap, CostReport, Serving
from backstay.records.problem import Problem
from backstay.records.pseudonym import pseudonym, shortened

SETTING = "costs"
MOST_SESSIONS = 10_000
_MOST_DAYS = 3660
_MOST_NAMED = 10


class Question(NamedTuple):
    window: Asked = Asked()
    tenant: str | None = None
    session: str | None = None  # its name or its pseudonym
    top: int = 10  # sessions


def report(
    connection: Connection,
    question: Question,
    now: float,
    config: Config | None = None,
    secret: bytes = b"",
) -> CostReport:
    """`config` gives token prices, and GPU prices where the ledger has none. Raises Problem."""
    if not 0 <= question.top <= MOST_SESSIONS:
        raise Problem(f"`top` is out of range; give 0 to {MOST_SESSIONS}")
    if question.tenant is not None and not question.tenant.isprintable():
        raise Problem("no tenant can have that name; write it as the config does")
    costs = config.costs if config else settings.load(connection, SETTING, Costs) or Costs()
    asked = resolve(connection, question.window, costs.time_zone, now)
    gaps = coverage.gaps(connection, asked.from_s, asked.until_s, now)
    began_s, heard_s = coverage.known(connection) or (now, now)
    began_s = max(began_s, marks.read(connection, marks.TOTALS_FROM))
    # A day to spare, since a record's time may lie just outside its batch's.
    from_s = max(asked.from_s, int(began_s // DAY_S - 1) * DAY_S)
    until_s = max(from_s, min(asked.until_s, int(heard_s // DAY_S + 2) * DAY_S))
    if until_s - from_s > _MOST_DAYS * DAY_S:
        raise Problem(f"the window has over {_MOST_DAYS} days of records; give a shorter one")
    window = Window(from_s, until_s, asked.zone)

    notes = list(_coverage_notes(asked, began_s, gaps))
    serving = None
    if question.tenant is None and question.session is None:
        paid_ms = int(max(from_s, began_s) * 1000), int(min(until_s, heard_s) * 1000)
        split = Split(connection, costs, window, paid_ms, gaps)
        serving = split.serving(fleet.history(connection, costs.currency, config))
        notes += _serving_notes(split, serving)
    charged = _charges(connection, costs, window, question, secret)
    notes += _charge_notes(costs, charged, question)
    if charged.by_session and from_s < marks.read(connection, sessions.THINNED_UNTIL):
        notes.append(
            "On days past ledger.keep_requests only the heaviest sessions are kept, "
            "so a session may have used more than is shown."
        )
    return CostReport(
        from_s=asked.from_s,
        until_s=min(asked.until_s, now),
        time_zone=asked.zone.key,
        currency=costs.currency,
        incomplete=bool(gaps),
        gaps=[CostGap(**msgspec.structs.asdict(gap)) for gap in gaps],
        serving=serving,
        charges=charged,
        notes=notes,
    )


def _charges(
    connection: Connection, costs: Costs, window: Window, question: Question, secret: bytes
) -> Charges:
    prices, tenant = PriceList(costs), question.tenant
    detail = charges.by_day(connection, prices, window, tenant)
    edges_s = window.from_s // QUARTER_S * QUARTER_S, -(-window.until_s // QUARTER_S) * QUARTER_S
    names: set[str] = set()
    uncharged = None  # a session's free requests are not summed
    if (name := question.session) is not None:
        tenants = {key.tenant or "" for key in detail}
        names = {pseudonym(secret, own, shortened(name)) for own in tenants}
        names |= {name} if name.isalnum() else set()
        widened = Window(*edges_s, window.zone)
        detail = charges.sessions_by_day(connection, prices, widened, tenant, names)
    by_tenant, total = charges.regrouped(detail, "tenant"), Counter[str]()
    for sums in by_tenant.values():
        total.update(sums)
    if name is None:
        counts = totals.read(connection, totals.Scope(tenant), window.from_s, window.until_s)
        uncharged = sum(count.requests for count in counts) - total["requests"]
        if question.top and total["session_requests"]:
            names = sessions.candidates(connection, *edges_s, question.top, tenant)
    found = charges.dearest_first(charges.by_session(connection, prices, edges_s, names))
    return Charges(
        total=charges.charge(Key(), total),
        by_tenant=charges.dearest_first(by_tenant),
        by_model=charges.dearest_first(charges.regrouped(detail, "model")),
        by_day=charges.in_order(charges.regrouped(detail, "day")),
        by_session=[row for row in found if tenant in (None, row.tenant)][: question.top],
        detail=charges.in_order(detail),
        uncharged_requests=uncharged,
        method=charges.METHOD,
        caching_method=charges.CACHING_METHOD,
    )


def _coverage_notes(asked: Window, began_s: float, gaps: list[coverage.Gap]) -> Iterator[str]:
    def local(at_s: float) -> str:
        return f"{datetime.fromtimestamp(at_s, asked.zone):%Y-%m-%d %H:%M:%S}"

    if gaps:
        longest = max(gaps, key=lambda gap: gap.until_s - gap.from_s)
        yield (
            f"Incomplete: this window has {len(gaps):,} gap(s) in its records, the longest from "
            f"{local(longest.from_s)} to {local(longest.until_s)} ({longest.cause}). Charges may "
            "be too low. GPU time in a gap is unrecorded, and none counts after the last record."
        )
    if asked.from_s < began_s:
        yield f"The ledger begins at {local(began_s)}, and no earlier GPU time counts."


def _serving_notes(split: Split, serving: Serving) -> Iterator[str]:
    if serving.paid is None and (split.unpriced or serving.replicas):
        yield (
            "No GPU has a price, so the cost to serve is unknown. Add `costs: {gpu_hour: 2.50}` "
            "to the config, and `gpus` to each replica."
        )
    elif split.unpriced:
        yield (
            f"No GPU price for {_named(split.unpriced)}, whose cost and tokens the cost to serve "
            "leaves out. Set costs.gpu_hour, or the replica's own gpu_hour."
        )
    if split.assumed:
        yield f"One GPU is assumed for {_named(split.assumed)}. Set the replica's `gpus`."
    if split.backdated:
        yield f"For {_named(split.backdated)}, time before any price was set has the first price."


def _charge_notes(costs: Costs, charged: Charges, question: Question) -> Iterator[str]:
    total = charged.total
    if not total.requests:
        whose = "" if question.session is None else " of that session"
        yield f"No request{whose} in this window was charged."
    if not costs.prices:
        yield (
            "No model has a token price, so charges are unknown. Add `costs: {prices: "
            "[{model: NAME, since: 2026-01-01, input: 5, output: 25}]}` to the config, "
            "in money per million tokens."
        )
    elif total.unpriced_requests:
        models = [row.model or "" for row in charged.by_model if row.unpriced_requests]
        yield (
            f"No token price held for {total.unpriced_requests:,} request(s) to {_named(models)}, "
            "which the charges leave out. Add one to costs.prices, or give an earlier `since`."
        )
    if total.estimated_requests:
        yield (
            f"The tokens of {total.estimated_requests:,} request(s) are estimates, "
            "since no engine counted them."
        )
    if total.cache_unknown_requests:
        models = [row.model or "" for row in charged.by_model if row.cache_unknown_requests]
        yield (
            f"For {total.cache_unknown_requests:,} request(s) to {_named(models)}, the engine did "
            "not report cached tokens. All their input is priced as uncached, and what caching "
            "saved on them is unknown. That is usual for embeddings and cut answers. For the "
            "rest, vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report."
        )


def _named(names: Collection[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(sorted(names)[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
