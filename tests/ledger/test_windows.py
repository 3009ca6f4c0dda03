from datetime import date

import pytest

from backstay.ledger.windows import calendar, written


@pytest.mark.parametrize(
    ("unit", "day", "zone", "first", "hours"),
    [
        ("day", "2026-03-29", "Europe/Berlin", "2026-03-29T00:00:00+01:00", 23),
        ("day", "2026-10-25", "Europe/Berlin", "2026-10-25T00:00:00+02:00", 25),
        ("day", "2018-11-04", "America/Sao_Paulo", "2018-11-04T01:00:00-02:00", 23),  # no midnight
        ("day", "2025-11-02", "America/Havana", "2025-11-02T00:00:00-04:00", 25),  # two midnights
        ("week", "2027-01-03", "Asia/Kathmandu", "2026-12-28T00:00:00+05:45", 168),
        ("month", "2028-02-29", "UTC", "2028-02-01T00:00:00+00:00", 29 * 24),
        ("month", "2027-01-31", "UTC", "2027-01-01T00:00:00+00:00", 31 * 24),
        ("quarter", "2026-12-31", "Europe/Berlin", "2026-10-01T00:00:00+02:00", 92 * 24 + 1),
        ("quarter", "2027-02-01", "UTC", "2027-01-01T00:00:00+00:00", 90 * 24),
    ],
)
def test_a_calendar_window_follows_its_zones_clocks(unit, day, zone, first, hours):
    window = calendar(unit, date.fromisoformat(day), zone)
    assert (written(window.from_s, zone), window.until_s - window.from_s) == (first, hours * 3600)
