import pytest

from backstay.tables.numbers import Numbers
from backstay.tables.times import Times

EVENING_S = 1706724930  # 2024-01-31 18:15:30 UTC


def read(*cells):
    times = Times(Numbers())
    return [times.read(cell) for cell in cells]


@pytest.mark.parametrize(
    "cell",
    [
        "2024-01-31 18:15:30.0000000",
        "2024-01-31T20:15:30+02:00",
        "2024-01-31 18:15:30 UTC",
        "20240131T181530Z",
        "2024/1/31 18:15:30",
        "31/01/24 18:15:30,0",
        "1/31/2024 6:15:30\u202fPM",
        "31.01.2024 18:15:30",
        "31-Jan-2024 18:15:30",
        "January 31, 2024, 1:15:30 pm -05:00",
        "45322,76076388889",
        "1706724930",
        1706724930000,
        "1.70672493e15",
        1706724930 * 10**9,
    ],
)
def test_one_moment_reads_alike_in_every_form(cell):
    assert read(cell) == [pytest.approx(EVENING_S, abs=1e-3)]


def test_twelve_in_the_morning_is_midnight():
    assert read("1/31/2024 12:05 AM", "1/31/2024 12:05 PM") == read(
        "2024-01-31 00:05", "2024-01-31 12:05"
    )


def test_an_earlier_row_settles_whether_the_day_comes_first():
    assert read("31/01/2024", "01/02/2024") == read("2024-01-31", "2024-02-01")
    assert read("01/31/2024", "01/02/2024") == read("2024-01-31", "2024-01-02")


@pytest.mark.parametrize(
    ("cells", "phrase"),
    [
        (["01/02/2024 10:00"], "ambiguous"),
        (["31/01/2024", "01/31/2024"], "no real date"),
        (["2023-02-29 10:00"], "no real date"),
        (["15:46.7"], "has no date"),
        (["Total"], "not a time"),
        (["12.5"], "neither an epoch"),
        (["1706724930", "1706724930000"], "the first row has epoch seconds"),
        (["2024-01-31 18:00Z", "2024-01-31 18:01"], "the first row has a time with a zone"),
    ],
)
def test_a_doubtful_time_is_refused_with_the_reason(cells, phrase):
    with pytest.raises(ValueError, match=phrase):
        read(*cells)
