import csv
import io
import json
from typing import get_args

import pytest
from typer.testing import CliRunner

from backstay.cli import cost
from backstay.cli.main import app
from backstay.ledger.cost import export
from backstay.records.problem import Problem
from tests.ledger.cost.samples import HOUR, PRICE, T0, config, used
from tests.support.ledger import filled


@pytest.fixture
def run(tmp_path):
    records = [used(T0 + 9, tenant="=cmd()", session="s1"), used(T0 + 9, model="[b]\x1b[2J")]
    filled(tmp_path, records, from_s=T0, until_s=T0 + HOUR).close()
    given = config(gpu_hour=2, prices=[PRICE]).model_dump_json(
        include={"costs", "replicas"}, exclude_unset=True
    )
    (tmp_path / "c.yaml").write_text(given)

    def invoke(*flags, priced=True):
        flags += ("--state", tmp_path, "--from", "2026-01-01", "--until", "2026-01-01T00:30")
        flags += ("--config", tmp_path / "c.yaml") * priced
        return CliRunner().invoke(app, ["cost", *map(str, flags)], catch_exceptions=False).stdout

    return invoke


def test_the_tables_state_their_methods_and_keep_names_as_text(run):
    text = " ".join(run().split())
    assert "=cmd() 1 100 0 900 0.023" in text
    assert r"[b]\x1b[2J 1 100 0 900 unknown" in text
    assert "Charged: at least 0.023 for 2 request(s)" in text
    assert "paid 1.00" in text
    assert text.count("Method:") == 2


def test_with_no_prices_it_shows_tokens_and_how_to_add_prices(run):
    text = " ".join(run(priced=False).split())
    assert "=cmd() 1 100 0 900 unknown" in text
    assert "costs: {gpu_hour: 2.50}" in text
    assert "costs: {prices:" in text


def test_json_gives_money_as_exact_text(run):
    found = json.loads(run("--json"))
    assert (found["serving"]["paid"], found["charges"]["total"]["charge"]) == ("1", "0.023")


def test_a_tenant_named_as_a_formula_stays_text_in_the_csv(run):
    rows = list(csv.DictReader(io.StringIO(run("--csv"))))
    assert [(row["tenant"], row["charge"]) for row in rows] == [("'=cmd()", "0.023"), ("acme", "")]


@pytest.mark.parametrize("by", get_args(export.By))
def test_each_table_can_be_shown_alone_or_exported(run, by):
    assert by in get_args(cost.By)
    header, *rows = csv.reader(io.StringIO(run("--csv", "--by", by)))
    assert {len(row) for row in rows} == {len(header)}
    assert len(run()) > len(run("--by", by))
    assert rows[0][0].lstrip("'").replace("\ufffd", r"\x1b") in run("--by", by)


@pytest.mark.parametrize(
    "flags",
    [
        ("--json", "--csv"),
        ("--top", -1),
        ("--tenant", "\udcff"),
        ("--by", "replica", "--tenant", "a"),
        ("--csv", "--by", "serving", "--tenant", "a"),
    ],
)
def test_a_bad_question_is_a_problem(run, flags):
    with pytest.raises(Problem):
        run(*flags)
