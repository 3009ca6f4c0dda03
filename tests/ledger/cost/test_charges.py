from decimal import Decimal

import pytest

from backstay.config.schema import Retention
from backstay.ledger import retention
from backstay.ledger.cost import sessions
from backstay.records.pseudonym import pseudonym, shortened
from backstay.records.request import FIXED_MESSAGE, AttemptRecord
from backstay.records.verdict import Verdict
from tests.ledger.cost.samples import DAY, HOUR, PRICE, T0, ask, config, used
from tests.support.ledger import fill

PRICED = config(prices=[PRICE])


def attempt(verdict):
    return [AttemptRecord("a1", verdict, 0.0, 1.0, 100, 900)]


@pytest.mark.parametrize(
    ("tokens", "charge", "saved"),
    [
        ((100, 900, 0), "0.023", 0),
        ((900, 100, 0), "0.007", 0),
        ((900, 100, 800), "0.0034", "0.0036"),
    ],
)
def test_the_worked_examples_at_5_and_25_per_million(ledger, tokens, charge, saved):
    fill(ledger, [used(T0 + 5, *tokens)])
    total = ask(ledger, PRICED).charges.total
    assert (str(total.charge), total.saved) == (charge, Decimal(saved))


def test_reasoning_tokens_are_output_and_count_once(ledger):
    fill(ledger, [used(T0 + 5, 100, 900, reasoning_tokens=700)])
    assert ask(ledger, PRICED).charges.total.charge == Decimal("0.023")


def test_money_is_exact_at_both_ends_of_its_range(ledger):
    fill(ledger, [used(T0 + 5, 1, 10**9 + 1, 1)])
    price = {"model": "m", "input": "0.000000001", "output": "999999999.999999999"}
    charge = ask(ledger, config(prices=[price])).charges.total.charge
    assert charge == Decimal("1000000000999.9999989999999991")


@pytest.mark.parametrize(
    ("changes", "is_charged"),
    [
        ({"outcome": "cancelled", "attempts": attempt(Verdict.CANCELLED)}, True),
        ({"outcome": "cancelled", "attempts": attempt(Verdict.BROKEN)}, False),
        ({"outcome": "cancelled", "attempts": []}, False),
        ({"outcome": "bad", "attempts": attempt(Verdict.CANCELLED)}, False),
        ({"outcome": "bad", "attempts": attempt(Verdict.EXPIRED)}, False),
        ({"outcome": "malformed", "attempts": attempt(Verdict.REJECTED)}, False),
        ({"outcome": "bad", "reason": "fallback", "fallback": FIXED_MESSAGE}, False),
        ({"outcome": "bad", "reason": "fallback", "fallback": "m", "model": "big"}, True),
        ({"attempts": attempt(Verdict.BROKEN) + attempt(Verdict.OK)}, True),
    ],
)
def test_only_what_a_model_answered_is_charged_and_only_once(ledger, changes, is_charged):
    fill(ledger, [used(T0 + 5, **changes)])
    charges = ask(ledger, PRICED).charges
    assert charges.total.charge == Decimal("0.023") * is_charged
    assert charges.uncharged_requests == (not is_charged)


def test_a_price_holds_from_midnight_in_the_configs_zone_whatever_the_reports(ledger):
    midnight_s = T0 + DAY - 5 * HOUR - 45 * 60
    fill(ledger, [used(midnight_s - 1), used(midnight_s)])
    dearer = {"model": "m", "since": "2026-01-02", "input": 50, "output": 250}
    given = config(prices=[dearer, PRICE], time_zone="Asia/Kathmandu")

    def days(**window):
        found = ask(ledger, given, now=T0 + 3 * DAY, window=window).charges.by_day
        return {row.day: str(row.charge) for row in found}

    assert days() == {"2026-01-01": "0.023", "2026-01-02": "0.23"}
    assert days(time_zone="UTC") == {"2026-01-01": "0.253"}


def test_every_grouping_adds_up_to_the_total(ledger):
    records = [
        used(
            T0 + i * 7919,
            i,
            2 * i,
            i // 3,
            tenant=f"t{i % 3}",
            model="mn"[i % 2],
            session=f"s{i % 5}",
        )
        for i in range(60)
    ]
    fill(ledger, records)
    given = config(prices=[PRICE, PRICE | {"model": "n", "cached": "1"}], time_zone="US/Pacific")
    c = ask(ledger, given, now=T0 + 9 * DAY, top=100).charges
    cached = {"m": Decimal("0.5"), "n": 1}
    millionths = sum(
        (r.input_tokens - r.cached_tokens) * 5
        + r.cached_tokens * cached[r.model]
        + r.output_tokens * 25
        for r in records
    )
    for rows in ([c.total], c.by_tenant, c.by_model, c.by_day, c.by_session, c.detail):
        assert sum(row.charge for row in rows) * 10**6 == millionths


def test_time_with_no_price_is_unknown_and_not_free(ledger):
    fill(ledger, [used(T0 + 5), used(T0 + DAY), used(T0 + DAY, model="n")])
    found = ask(ledger, config(prices=[PRICE | {"since": "2026-01-02"}]), now=T0 + DAY + 1)
    rows = [(row.charge, row.unpriced_requests) for row in found.charges.by_model]
    assert rows == [(Decimal("0.023"), 1), (None, 1)]
    assert "No token price held for 2 request(s) to m, n" in "".join(found.notes)


def test_estimates_and_an_engine_silent_on_its_cache_are_said(ledger):
    fill(ledger, [used(T0 + 5, cached_tokens=None, is_counted=False)])
    found = ask(ledger, PRICED)
    total, notes = found.charges.total, "".join(found.notes)
    assert (total.cached_tokens, total.saved, total.could_save) == (None, None, None)
    assert "1 request(s) are estimates" in notes
    assert "did not report cached tokens" in notes


def test_caching_could_save_what_a_session_sent_before_across_batches(ledger):
    fill(ledger, [used(T0 + 5, 1000, session="s"), used(T0 + 6, 2000, 900, 400, session="s")])
    fill(ledger, [used(T0 + 1000, 3000, session="s"), used(T0 + 1000, 500, session="other")])
    total = ask(ledger, PRICED).charges.total
    per_token = Decimal("4.5") / 10**6
    assert total.saved == 400 * per_token
    assert total.could_save == (600 + 2000) * per_token
    assert total.could_save_at_most == 6100 * per_token


@pytest.mark.parametrize("window", [{}, {"start": "2026-01-01T00:15"}])
def test_an_agent_loop_stands_out_among_more_sessions_than_are_ranked(ledger, window):
    for day_s in (T0, T0 + DAY, T0 + 2 * DAY):
        crowd = [used(day_s + HOUR, session=f"{day_s}n{i}") for i in range(sessions.KEPT + 20)]
        loop = [used(day_s + HOUR, 100, 1, session="loop")] if day_s == T0 + DAY else []
        fill(ledger, crowd + loop)
    fill(ledger, [used(T0 + HOUR + i, session="loop") for i in range(50)])  # they come late
    first, *rest = ask(ledger, PRICED, now=T0 + 3 * DAY, window=window).charges.by_session
    assert (first.session, first.requests, len(rest)) == ("loop", 51, 9)
    assert len(ask(ledger, PRICED, now=T0 + 3 * DAY, top=1000).charges.by_session) == 361


@pytest.mark.parametrize("name", ["chat-7", "x" * 200, "\udcff"])
def test_a_session_is_found_by_its_name_in_each_tenant_or_by_its_pseudonym(ledger, name):
    stored = {tenant: pseudonym(b"key", tenant, shortened(name)) for tenant in ("a", "b")}
    fill(ledger, [used(T0 + 5, tenant=t, session=s) for t, s in [*stored.items(), ("a", "z")]])

    def tenants(**question):
        return [row.tenant for row in ask(ledger, secret=b"key", **question).charges.by_session]

    assert tenants(session=name) == ["a", "b"]
    assert tenants(session=name, tenant="b") == tenants(session=stored["b"]) == ["b"]
    assert tenants(session="nobody") == []
    assert tenants(tenant="a") == ["a", "a"]


def test_retention_thins_sessions_keeps_the_totals_and_at_last_removes_them(ledger):
    fill(ledger, [used(T0 + HOUR, 100 + i, session=f"s{i}") for i in range(sessions.KEPT + 5)])
    fill(ledger, [used(T0 + DAY, session="next")])
    asked = {"window": {"month": "2026-01"}, "top": 1000}
    before = ask(ledger, PRICED, now=T0 + 50 * DAY, **asked).charges
    for days in (50, 51):
        retention.prune(ledger, Retention(), T0 + days * DAY)
    after = ask(ledger, PRICED, now=T0 + 51 * DAY, **asked)
    assert after.charges.total == before.total
    assert len(after.charges.by_session) == len(before.by_session) - 5
    assert "only the heaviest sessions" in "".join(after.notes)
    retention.prune(ledger, Retention(), T0 + 500 * DAY)
    with ledger.reading() as connection:
        for name in ("usage", "work", "busy", "sessions", "heavy_sessions"):
            assert not connection.exec_driver_sql(f"SELECT * FROM cost_{name}").all()


def test_a_sessions_report_charges_that_session_alone_in_every_table(ledger):
    fill(ledger, [used(T0 + 5, session=name) for name in ("mine", "other", "")])
    c = ask(ledger, PRICED, session="mine").charges
    for rows in ([c.total], c.by_tenant, c.by_model, c.by_day, c.by_session, c.detail):
        assert [(row.requests, row.charge) for row in rows] == [(1, Decimal("0.023"))]
    assert c.uncharged_requests is None
