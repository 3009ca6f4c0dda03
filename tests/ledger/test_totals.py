import math
import random
from collections import Counter

import pytest
from sqlalchemy import func, select

from backstay.backends.database import used_bytes
from backstay.config.schema import Retention
from backstay.config.slo import Objective
from backstay.ledger import coverage, objectives, periods, requests, retention, tables, totals
from backstay.ledger.totals import Scope
from tests.support.ledger import ended, filled

DAY_S = 86400
START_S = 20_000 * DAY_S


def spread(count, seconds, seed=0):
    draw = random.Random(seed)
    return [
        ended(
            START_S + draw.choice([draw.uniform(0, seconds), draw.randrange(0, seconds, 900)]),
            tenant=draw.choice("ab"),
            outcome=draw.choice(["good", "good", "bad", "cancelled"]),
            first_token_s=draw.choice([None, draw.uniform(0, 1)]),
        )
        for _ in range(count)
    ]


def counted(database, from_s, until_s, scope=None):
    with database.reading() as connection:
        return sum(t.requests for t in totals.read(connection, scope or Scope(), from_s, until_s))


def test_any_window_counts_just_what_ended_in_it(tmp_path):
    records, draw = spread(3000, 3 * DAY_S), random.Random(1)
    database = filled(tmp_path, records)
    edges = [r.ended_s for r in records[:40]] + [START_S + n * DAY_S for n in range(4)] + [math.inf]
    for _ in range(60):
        from_s, until_s = sorted(draw.sample(edges, 2))
        own = [r for r in records if from_s <= r.ended_s < until_s and r.tenant == "a"]
        with database.reading() as connection:
            found = totals.read(connection, Scope("a"), from_s, until_s)
            waits = totals.read_latencies(connection, "first_token", Scope("a"), from_s, until_s)
        assert {t.outcome: t.requests for t in found} == Counter(r.outcome for r in own)
        assert sum(t.output_tokens for t in found) == sum(r.output_tokens for r in own)
        in_time = [r for r in own if r.first_token_s is not None and r.first_token_s <= 0.25]
        assert sum(n for ms, n in waits.items() if ms <= 250) == len(in_time)


@pytest.mark.parametrize(
    ("seconds", "ms"), [(0, 0), (0.0071, 8), (0.1, 100), (0.1001, 110), (0.29, 290), (1.25, 1300)]
)
def test_a_time_is_rounded_up_to_two_digits(seconds, ms):
    assert totals.at_most_ms(seconds) == ms


def test_a_record_comes_back_whole(tmp_path):
    record = ended(
        START_S, observed=["rate", "lane.timeout"], cached_tokens=0, user="u", hedged=True
    )
    with filled(tmp_path, [record]).reading() as connection:
        assert requests.find(connection, record.id) == record
        assert requests.find(connection, "\ud800") is None


def rows(database):
    with database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(tables.requests))


def test_totals_outlast_the_requests_and_then_expire_as_a_gap(tmp_path):
    records = spread(500, 2 * DAY_S)
    database, config = filled(tmp_path, records), Retention()
    assert retention.prune(database, config, START_S + 30 * DAY_S) and rows(database) == 500
    assert retention.prune(database, config, START_S + 40 * DAY_S) and rows(database) == 0
    assert counted(database, START_S, math.inf) == 500
    # An edge moves back to the quarter of an hour.
    assert counted(database, START_S + 1000, math.inf) == sum(
        r.ended_s >= START_S + 900 for r in records
    )
    retention.prune(database, config, now := START_S + 401 * DAY_S)
    kept = sum(r.ended_s >= START_S + DAY_S for r in records)
    assert counted(database, START_S, math.inf) == kept
    with database.reading() as connection:
        assert coverage.gaps(connection, START_S, START_S + DAY_S, now)[0].cause == "expired"
        assert not coverage.gaps(connection, START_S + DAY_S + 1, START_S + DAY_S + 9, now)


def test_past_its_size_the_oldest_requests_go_and_the_counts_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_MOST_ROWS", 500)
    database = filled(tmp_path, spread(5000, 3600))
    with database.reading() as connection:
        config = Retention(max_size=used_bytes(connection) * 3 // 4)
    while not retention.prune(database, config, START_S + DAY_S):
        pass
    assert 1000 < rows(database) < 4000 and counted(database, START_S, math.inf) == 5000


def test_an_end_in_a_minute_that_has_partly_expired_moves_back_and_says_so(tmp_path):
    database = filled(tmp_path, [ended(START_S + n + 0.5) for n in range(180)])
    config = Retention()
    retention.prune(database, config, START_S + 89 + config.keep_requests)
    with database.reading() as connection:
        until_s = periods.align(connection, START_S + 105)
    assert counted(database, START_S, START_S + 105) == until_s - START_S


@pytest.mark.parametrize("from_s", [START_S - DAY_S, START_S + 0.5])
def test_a_stream_that_waited_in_vain_is_a_late_first_token(tmp_path, from_s):
    def unanswered(outcome, duration_s):
        return ended(START_S + 1, outcome=outcome, duration_s=duration_s, first_token_s=None)

    records = [ended(START_S + 1), unanswered("bad", 6), unanswered("cancelled", 3)]
    records += [unanswered("bad", 2), unanswered("malformed", 9)]
    objective = Objective(name="o", kind="first_token", threshold=2, target=0.9)
    with filled(tmp_path, records).reading() as connection:
        events = objectives.count(connection, objective, from_s, math.inf)
    assert (events.good, events.bad) == (1, 2)
