import contextlib
import math
import random

import pytest
from sqlalchemy import func, select

from backstay.ledger import throughput
from backstay.ledger.totals import Scope
from tests.storage.samples import record
from tests.support.ledger import fill, filled

DAY_S = 86_400
T = 20_000 * DAY_S


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(filled(tmp_path)) as database:
        yield database


def served(at_s, for_s, rate, *, queue_s=0, **changes):
    """It made `rate` tokens a second for `for_s`, after its wait. The promise is 100."""
    fields = {"promised": 100, "provisioned": True, "first_token_s": queue_s, **changes}
    times = {"time_s": T + at_s, "queue_s": queue_s, "duration_s": queue_s + for_s}
    return record(f"r{random.random()}", output_tokens=int(rate * for_s), **times, **fields)


def refused(at_s, reason, **changes):
    fields = {"outcome": "bad", "first_token_s": None, "attempts": [], **changes}
    return served(at_s, 0, 0, reason=reason, **fields)


def count(ledger, from_s=0, until_s=math.inf, **scope):
    with ledger.reading() as connection:
        return throughput.count(connection, Scope(**scope), T + from_s, T + until_s)


GOOD, BAD, NONE = (1, 0), (0, 1), (0, 0)
TIMED_OUT = {"outcome": "bad", "reason": "timeout", "first_token_s": None}
PACED = {"promised_per_stream": 10}
CASES = {
    "asking for little": ([served(5, 10, 3)], GOOD),
    "eight slow streams": ([served(5, 30, 2, **PACED) for _ in range(8)], BAD),
    "one stream at its pace": ([served(5, 30, 10, **PACED)], GOOD),
    "slow streams that make the promise": ([served(5, 30, 2, **PACED) for _ in range(50)], GOOD),
    "a plain call that was mostly prompt": (
        [served(5, 30, 1, first_token_s=None, input_tokens=90_000, **PACED)],
        GOOD,
    ),
    "a moment's wait": ([served(5, 10, 3, queue_s=0.9)], GOOD),
    "a wait with nothing given": ([served(5, 10, 3, queue_s=2)], BAD),
    "a wait at the promise": ([served(0, 20, 100), served(5, 1, 1, queue_s=10)], GOOD),
    "a wait just under the promise": ([served(0, 20, 99), served(5, 1, 1, queue_s=10)], BAD),
    "a wait made up for in the minute": ([served(0, 30, 200, queue_s=10)], GOOD),
    "a wait beyond the promise": ([served(5, 1, 1, queue_s=10, provisioned=False)], GOOD),
    "a full queue": ([refused(5, "queue_full")], BAD),
    "a full queue beyond the promise": ([refused(5, "queue_full", provisioned=False)], GOOD),
    "no replica": ([refused(5, "unavailable", provisioned=False, lane="", model="")], BAD),
    "a refusal at the promise": ([served(0, 20, 100), refused(5, "overloaded")], GOOD),
    "its own quota": ([refused(5, "rate_limited", lane="")], NONE),
    "its own mistake": ([refused(5, "input_too_long", outcome="malformed")], NONE),
    "no promise": ([refused(5, "queue_full", promised=0)], NONE),
    "leaving after a wait": ([refused(5, "caller_left", outcome="cancelled", queue_s=9)], BAD),
    "a hung plain call": ([served(5, 30, 500, **TIMED_OUT)], BAD),
    "a fallback": ([served(5, 9, 999, outcome="bad", reason="fallback", fallback="small")], BAD),
}


@pytest.mark.parametrize(("records", "events"), CASES.values(), ids=CASES)
def test_a_minute_is_judged_by(ledger, records, events):
    fill(ledger, records)
    assert count(ledger) == events


def test_a_long_answer_mends_the_minutes_that_it_ran_through(ledger):
    fill(ledger, [refused(70, "queue_full")])
    assert count(ledger) == BAD
    fill(ledger, [served(0, 290, 100)])
    assert count(ledger) == (5, 0)


def test_each_wait_is_held_to_the_promise_of_its_time(ledger):
    waits = refused(10, "queue_full"), refused(70, "queue_full", promised=200)
    fill(ledger, [*waits, served(0, 110, 150, promised=200)])
    assert (count(ledger, 0, 60), count(ledger, 60)) == (GOOD, BAD)


def test_a_minute_is_in_the_window_that_holds_its_start(ledger):
    fill(ledger, [served(minute * 60 + 30, 1, 1) for minute in (0, 1, 15, 1440, 1441)])
    windows = (0, 60), (0, 60.5), (0.5, 60), (-DAY_S, DAY_S), (1, DAY_S + 60), (900, math.inf)
    assert [count(ledger, *window)[0] for window in windows] == [1, 2, 0, 3, 3, 3]


def test_a_minute_counts_once_for_a_tenant_and_for_each_model_and_version_used(ledger):
    fill(ledger, [served(1, 1, 1, version="v1"), served(2, 1, 1, model="n", version="v2")])
    fill(ledger, [refused(3, "queue_full", tenant="bolt")])
    assert count(ledger) == count(ledger, model="m") == (1, 1)
    assert count(ledger, tenant="acme") == count(ledger, version="v2") == GOOD
    assert count(ledger, model="m", version="v2") == NONE


def test_the_verdicts_do_not_depend_on_how_records_are_batched(ledger):
    draw = random.Random(1).uniform
    asked = [(draw(0, 3000), draw(0, 200), draw(0, 50), draw(0, 5)) for _ in range(100)]
    fill(ledger, [served(*own, queue_s=wait_s) for *own, wait_s in asked])
    for *own, wait_s in asked:
        fill(ledger, [served(*own, queue_s=wait_s, tenant="bolt")])
    assert count(ledger, tenant="acme") == count(ledger, tenant="bolt")
    assert all(count(ledger))


def test_old_seconds_go_by_themselves_and_old_verdicts_with_retention(ledger):
    for day in (0, 3):
        fill(ledger, [served(day * DAY_S, 1, 1)])
    assert count(ledger) == (2, 0)
    with ledger.writing() as connection:
        assert connection.scalar(select(func.count()).select_from(throughput.open_minutes)) == 1
        throughput.prune(connection, T + DAY_S)
    assert count(ledger) == GOOD
