import contextlib

import pytest
from sqlalchemy import delete, event

from backstay.config.alerts import Alerts
from backstay.config.slo import DEFAULT, Objective
from backstay.ledger import tables
from backstay.ledger.alerting.burn import evaluate
from backstay.ledger.alerting.counters import Counters
from tests.support.ledger import ended, fill, filled

NOW = 1_800_000_030.5
H, D = 3600, 86400
# On 100 hours the first rule's limit is a burn of 2.
AT_TWO = {"name": "o", "window": "100h"}


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(filled(tmp_path)) as database:
        yield database


def add(ledger, at_s, good=0, bad=0, reason="upstream_failed", **changes):
    records = [ended(at_s, **changes) for _ in range(good)]
    records += (ended(at_s, outcome="bad", reason=reason, **changes) for _ in range(bad))
    fill(ledger, records)


def holding(ledger, objective=DEFAULT, now=NOW):
    with ledger.reading() as connection:
        return {c.severity: c for c in evaluate(connection, Alerts(min_events=5), objective, now)}


@pytest.mark.parametrize(
    ("good", "bad", "target", "fires"),
    [
        (18, 2, 0.95, False),
        (48, 2, 0.98, False),
        (2, 3, 0.95, True),
        (8, 2, 0.9, False),
        (1, 3, 0.95, False),
        (0, 0, 0.95, False),
    ],
)
def test_a_page_needs_five_events_and_a_burn_strictly_above_two(ledger, good, bad, target, fires):
    add(ledger, NOW - 1, good, bad)
    add(ledger, NOW - 2 * H, good=100)  # keeps the six-hour rule silent
    assert ("page" in holding(ledger, Objective(**AT_TWO, target=target))) == fires


def test_a_spike_that_the_long_window_absorbs_is_no_page(ledger):
    add(ledger, NOW - 1, bad=2)
    add(ledger, NOW - 50 * 60, good=400)
    assert list(holding(ledger)) == ["ticket"]


def test_each_alert_clears_as_its_last_short_window_recovers(ledger):
    add(ledger, NOW - 1, good=5, bad=5)
    found = [sorted(holding(ledger, now=NOW + s)) for s in (0, 600, 1900, 3 * H, 6 * H + 60)]
    assert found == [["page", "ticket"], ["page", "ticket"], ["ticket"], ["ticket"], []]


def test_an_alert_has_figures_a_recipient_an_action_and_an_end(ledger):
    add(ledger, NOW - 1, good=5, bad=5)
    page = holding(ledger)["page"]
    assert "5 of 10 events in 1h were bad, a burn of 500.00 against a limit of 14.4" in page.summary
    assert page.recipient == "on-call" and "backstay status" in page.action
    assert "14.4 over both 1h and 5m, or above 6 over both 6h and 30m" in page.clears
    assert (
        holding(ledger, Objective(name="o", target=0.999, recipient="ml"))["page"].recipient == "ml"
    )


def test_by_default_a_tenants_own_refusals_page_nobody(ledger):
    add(ledger, NOW - 1, good=5, bad=50, reason="rate_limited")
    assert not holding(ledger)


def test_a_latency_objective_alerts_for_its_own_scope(ledger):
    add(ledger, NOW - 1, good=10, first_token_s=0.9, model="slow")
    latency = {"name": "o", "kind": "first_token", "threshold": "500ms", "target": 0.99}
    assert "page" in holding(ledger, Objective(**latency, model="slow"))
    assert not holding(ledger, Objective(**latency, model="other"))


def test_evaluation_reads_no_requests_own_row(ledger):
    add(ledger, NOW - 1, bad=10)
    statements = []
    with ledger.reading() as connection:
        event.listen(connection, "before_cursor_execute", lambda *a: statements.append(a[2]))
        assert evaluate(connection, Alerts(), DEFAULT, NOW)
    assert statements and not any("FROM requests" in statement for statement in statements)


def test_counters_begin_with_the_process_and_never_fall(ledger):
    counters = Counters(NOW)

    def read(now, objective=DEFAULT):
        with ledger.reading() as connection:
            return counters.read(connection, [objective], now)[0][1:]

    add(ledger, NOW - 1, good=7)
    add(ledger, NOW + 1, good=2, bad=1)
    assert read(NOW + 2) == (2, 1)
    add(ledger, NOW + 5 * D, good=1)
    assert read(NOW + 5 * D) == (3, 1)
    with ledger.writing() as connection:
        connection.execute(delete(tables.totals).where(tables.totals.c.from_s < NOW + D))
    add(ledger, NOW + 5 * D, bad=1)
    assert read(NOW + 5 * D + 1) == (3, 2)
    assert read(NOW + 5 * D + 2, Objective(name="completion", target=0.9)) == (0, 0)
