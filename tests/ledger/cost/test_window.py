import pytest

from backstay.ledger.cost.window import Asked, resolve
from backstay.records.problem import Problem
from tests.ledger.cost.samples import DAY, HOUR, T0

NOW = T0 + 100 * DAY + 30


def window(ledger, **asked):
    with ledger.reading() as connection:
        return resolve(connection, Asked(**asked), "UTC", NOW)


@pytest.mark.parametrize(
    ("asked", "from_s", "until_s"),
    [
        ({}, T0 + 70 * DAY, NOW + 30),
        ({"window": "1e9d"}, 0, NOW + 30),
        ({"month": "last"}, T0 + 59 * DAY, T0 + 90 * DAY),
        ({"start": str(T0), "window": "1h"}, T0, T0 + HOUR),
        ({"month": "2025-12"}, T0 - 31 * DAY, T0),
        ({"month": "2026-01", "time_zone": "Europe/Berlin"}, T0 - HOUR, T0 + 31 * DAY - HOUR),
        ({"window": "2h", "until": "2026-01-01T03:00+01:00"}, T0, T0 + 2 * HOUR),
        ({"start": "2026-01-01 00:00:10", "until": "2026-01-01 00:00:20"}, T0, T0 + 60),
    ],
)
def test_a_window_is_read_and_widened_to_whole_minutes(ledger, asked, from_s, until_s):
    assert window(ledger, **asked)[:2] == (from_s, until_s)


def test_the_day_on_which_clocks_go_forward_has_23_hours(ledger):
    days = window(ledger, month="2026-03", time_zone="Europe/Berlin").days()
    assert {day.day: end - start for day, start, end in days if end - start != DAY} == {
        29: 23 * HOUR
    }


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"month": "2026-13"}, "not a month"),
        ({"month": "2026-01", "window": "1d"}, "whole window"),
        ({"start": "2026-01-01", "until": "2026-01-03", "window": "1d"}, "at most two"),
        ({"start": "yesterday"}, "not a time"),
        ({"until": "0001-01-01"}, "write a time"),
        ({"start": "2026-01-02", "until": "2026-01-02"}, "is empty"),
        ({"month": "2199-12"}, "in the future"),
        ({"window": "-1d"}, "positive duration"),
        *(
            ({"time_zone": name}, "time zone")
            for name in ("Mars/X", "", "Europe", "a\0", "x" * 999)
        ),
    ],
)
def test_a_bad_window_is_refused_with_its_mend(ledger, asked, message):
    with pytest.raises(Problem, match=message):
        window(ledger, **asked)
