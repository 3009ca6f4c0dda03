import pytest

from backstay.config.slo import Objective
from backstay.ledger.outcome_files import report_file
from backstay.ledger.windows import Window
from backstay.records.problem import Problem

TEN_S = 1_798_192_800  # 2026-12-25 10:00 UTC
HOUR = Window("fixed", TEN_S, TEN_S + 3600, "UTC")


@pytest.fixture
def read(tmp_path):
    def read(content, window=None, **rules):
        path = tmp_path / "outcomes.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return report_file(path, Objective(name="o", target=0.9, **rules), window, TEN_S)

    return read


PLAIN = "time,outcome\n2026-12-25T10:00:00Z,good\n2026-12-25T10:30:00Z,bad\n"
PLAIN += "2026-12-25T11:00:00Z,cancelled\n"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffOutcome;Time\r\nGood;25.12.2026 10:00\r\nBAD ;25.12.2026 10:30\r\n;\r\n"
        "Canceled;25.12.2026 11:00\r\n",
        "Our outcomes,,\n\ntime,outcome,\n12/25/26 10:00 AM,good,\n12/25/26 10:30 AM,bad,\n"
        "12/25/26 11:00 AM,cancelled,\n",
        "time,outcome\n46381.4166666666,good\n46381.4375,bad\n46381.4583333333,cancelled\n",
        "time,outcome\n1798192800000,good\n1798194600000,bad\n1798196400000,cancelled\n",
        PLAIN.replace(",", "\t").encode("utf-16"),
    ],
)
@pytest.mark.parametrize("window", [None, HOUR])
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_report(read, saved, window):
    found = read(saved, window)
    assert found == read(PLAIN, window)
    assert (found.good, found.bad, found.rows_outside_window) == (1, 1, 1 if window else 0)


@pytest.mark.parametrize("time", ["01/02/2026 10:00", "00:01.5", "10:00:00 AM"])
def test_a_doubtful_time_matters_only_when_there_is_a_window(read, time):
    assert read(f"time,outcome\n{time},good\n").good == 1
    with pytest.raises(Problem, match=r"outcomes\.csv:2: time"):
        read(f"time,outcome\n{time},good\n", HOUR)


def test_times_may_be_seconds_from_a_start(read):
    rows = "time,outcome\n0,bad\n59.5,good\n60,bad\n46381,bad\n"
    assert read(rows).eligible == 4
    assert read(rows, Window("fixed", 0, 60, "UTC")).sli == 0.5


@pytest.mark.parametrize("time", ["2026-12-25 11:15", "46381.46875"])
def test_a_time_with_no_zone_is_in_the_objectives(read, time):
    rows = f"time,outcome\n{time},good\n"
    assert (read(rows, HOUR).good, read(rows, HOUR, time_zone="Europe/Berlin").good) == (0, 1)


def test_more_columns_are_read_when_a_rule_needs_them(read):
    rows = "time,outcome,tenant,reason,client_retry\n1,bad,a,rate_limited,\n1,good,a,,1\n"
    rows += "1,good,a,,0\n1,bad,b,,\n"
    found = read(rows, tenant="a", over_quota="apart", client_retries="apart")
    assert (found.good, found.bad, found.excluded) == (1, 0, {"client_retry": 1, "over_quota": 1})
    with pytest.raises(Problem, match="time, outcome, tenant"):
        read(PLAIN, tenant="a")


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ("1,fine", "3: outcome: 'fine' is not known; write one of good, bad"),
        ("1,", "3: outcome: there is no value"),
        ("soon,good", "3: time: 'soon' is not a time"),
    ],
)
def test_a_bad_row_is_named_and_never_skipped(read, row, phrase):
    with pytest.raises(Problem, match=phrase):
        read(f"time,outcome\n0,good\n{row}\n")
