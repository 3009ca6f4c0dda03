import pytest

from backstay.tables.numbers import Numbers


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("12,5", 12.5),
        ("0,125", 0.125),
        ("1234.567", 1234.567),
        ("1.234,5", 1234.5),
        ("1,234,567", 1234567),
        ("-1\u202f234,5", -1234.5),
        ("1'234.5", 1234.5),
        ("3,74E+02", 374),
        ("３７４", 374),
        (7, 7),
    ],
)
def test_a_number_with_one_reading_needs_no_hint(cell, value):
    assert Numbers().read(cell) == value


@pytest.mark.parametrize(
    "cell", ["nan", "1e999", "1_000", "12 34", "1,23,4", "1.234.5", "5%", True, [1], 10**400]
)
def test_anything_else_is_refused(cell):
    with pytest.raises(ValueError, match=r"is not a (finite )?number"):
        Numbers().read(cell)


def test_a_number_with_two_readings_is_refused_until_the_column_settles_it():
    numbers = Numbers()
    with pytest.raises(ValueError, match="ambiguous"):
        numbers.read("1.234")
    numbers.read("2,5")
    assert (numbers.read("1.234"), numbers.read("1,234")) == (1234, 1.234)


def test_a_count_has_two_readings_only_if_both_are_whole():
    numbers = Numbers()
    with pytest.raises(ValueError, match="ambiguous"):
        numbers.read("1.000", whole=True)
    assert [numbers.read(cell, whole=True) for cell in ("1.234", "1.000")] == [1234, 1000]
    with pytest.raises(ValueError, match="not a whole number"):
        Numbers(".").read("1.234", whole=True)
