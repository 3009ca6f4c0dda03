import json

import pytest
from typer.testing import CliRunner

from backstay.cli.main import app
from backstay.config.alerts import Alerts
from backstay.ledger.alerting import conditions
from backstay.ledger.alerting.book import Book
from backstay.records.problem import Problem
from backstay.storage import alerts as stored
from backstay.storage.state import StateFolder


def run(state, *flags):
    return CliRunner().invoke(
        app, ["alerts", "--state", str(state), *flags], catch_exceptions=False
    )


@pytest.fixture
def state(tmp_path):
    with StateFolder(tmp_path).claim():
        return tmp_path


def test_without_serve_the_last_alerts_are_shown_and_names_stay_text(state):
    config, book = Alerts(recipient="[bold]ops[/]"), Book()
    book.update(config, [conditions.records_lost(config)], 100)
    book.update(config, [conditions.gateway_down(config)], 200)
    stored.store(state / stored.NAME, stored.encode(book.alerts))
    text = run(state).stdout
    for part in ("[bold]ops[/]", "When the gateway process", "RecordsLost", "nothing is watched"):
        assert part in text
    report = json.loads(run(state, "--json").stdout)
    assert [report["firing"][0]["started_s"], report["recent"][0]["resolved_s"]] == [200, 200]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"format": 1, "alerts": [', "damaged"),
        (b"\xff", "damaged"),
        (b'{"format": 9}', "upgrade"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_its_mend(state, content, cause):
    (state / stored.NAME).write_bytes(content)
    with pytest.raises(Problem, match=cause):
        run(state)


def test_a_test_alert_needs_a_running_serve(state):
    assert run(state, "--test").exit_code == 1


def test_a_wrong_folder_is_refused(tmp_path):
    with pytest.raises(Problem, match="--state"):
        run(tmp_path)
