import csv
import io
from decimal import Decimal
from fractions import Fraction

import pytest

from backstay.tables.writing import csv_text


def read_back(*cells, delimiter=","):
    text = csv_text(["name"] * len(cells), [cells])
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))[1:]


@pytest.mark.parametrize(
    "text", ["=cmd()", "+1", "-1", "@SUM(A1)", "  =cmd()", "\tx", "\rx", "\nx", "\uff1dcmd()"]
)
def test_text_that_a_spreadsheet_would_run_gets_an_apostrophe(text):
    assert read_back(text) == [["'" + text]]


@pytest.mark.parametrize("text", ["team-a", "a,b", 'say "hi"', "two\nlines", "2026-01-31", "日本"])
def test_other_text_comes_back_unchanged(text):
    assert read_back(text, 1) == [[text, "1"]]


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_no_formula_appears_when_the_file_is_opened_with_another_separator(delimiter):
    rows = read_back("x", "a;=cmd();b\t=cmd()\n=cmd()", delimiter=delimiter)
    cells = [cell for row in rows for cell in row]
    assert len(cells) > 2
    assert not any(cell.startswith("=") for cell in cells)


def test_numbers_stay_numbers_and_what_is_unknown_is_empty():
    cells = (-3, -0.5, Decimal("1E-7"), Fraction(1, 4), None, float("nan"), True)
    assert read_back(*cells) == [["-3", "-0.5", "0.0000001", "0.25", "", "", "true"]]


def test_control_characters_and_lone_surrogates_are_replaced():
    assert read_back("a\x00\x1b[2J\ud800") == [["a\ufffd\ufffd[2J\ufffd"]]


def test_the_header_is_guarded_too():
    assert csv_text(["=a", "b"], []) == "'=a,b\r\n"
