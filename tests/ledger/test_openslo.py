from pathlib import Path

import pytest

from backstay.config.load import load_config
from backstay.ledger import openslo
from backstay.records.problem import Problem

SAMPLES = Path(__file__).parents[3] / "shared" / "data" / "openslo"
LATENCY = "indicator: {spec: {thresholdMetric: {metricSource: {type: Prometheus}}}}"


def slo(window="{duration: 4w, isRolling: true}", goals="{target: 0.999}", more=""):
    head = "apiVersion: openslo/v1\nkind: SLO\nmetadata: {name: chat}\n"
    return f"{head}spec:\n  timeWindow: [{window}]\n  objectives: [{goals}]\n  {more}\n"


@pytest.fixture
def convert(tmp_path):
    """Gives the objectives as a config loads them, and the notes."""

    def convert(text, latency="first_token", unit=None):
        (tmp_path / "in.yaml").write_text(text)
        imported = openslo.read(tmp_path / "in.yaml", latency, unit)
        (tmp_path / "c.yaml").write_text("replicas: [http://a]\n" + imported.as_yaml())
        return load_config(tmp_path / "c.yaml").slos, "\n".join(imported.notes)

    return convert


def test_each_target_of_each_document_becomes_an_objective(convert):
    goals = "{displayName: In house, targetPercent: 99.95}, {target: 0.99}"
    service = "apiVersion: openslo/v1\nkind: Service\n"
    found, notes = convert(f"{slo(goals=goals)}---\n{service}---\n{slo()}---\n{slo()}")
    assert [(o.name, o.target, o.window / 86400) for o in found] == [
        ("chat-in-house", 0.9995, 28),
        ("chat-2", 0.99, 28),
        ("chat", 0.999, 28),
        ("chat-4", 0.999, 28),
    ]
    assert "object 2 (Service) is not carried over" in notes


@pytest.mark.parametrize(
    ("duration", "start", "calendar", "phrase"),
    [
        ("1M", "2026-01-01 00:00:00", "month", None),
        ("1Q", "2026-02-01 00:00:00", "quarter", "startTime"),
        ("1w", "2026-01-05 00:00:00", "week", None),
        ("1m", "2026-01-01 00:00:00", "month", "one minute"),
        ("1Y", "2026-01-01 00:00:00", None, "365 days"),
    ],
)
def test_a_calendar_window_is_kept_or_its_change_is_told(
    convert, duration, start, calendar, phrase
):
    window = f"{{duration: {duration}, calendar: {{startTime: {start}, timeZone: Asia/Tokyo}}}}"
    (found,), notes = convert(slo(window))
    assert (found.calendar, found.time_zone) == (calendar, "Asia/Tokyo" if calendar else "UTC")
    assert phrase in notes if phrase else "\n" not in notes


def test_a_threshold_becomes_a_latency_and_every_guess_is_told(convert):
    text = slo(goals="{op: lte, value: 0.257, target: 0.9}", more=LATENCY)
    (found,), notes = convert(text + "  budgetingMethod: Timeslices\n", "token_gap")
    assert (found.kind, found.threshold) == ("token_gap", 0.25)
    assert all(phrase in notes for phrase in ("0.257s", "down to 250ms", "Timeslices is not"))
    (found,), _ = convert(slo(goals="{op: lte, value: 30, target: 0.9}", more=LATENCY), unit="s")
    assert found.threshold == 30


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "no objective"),
        ("a: [", "not valid YAML"),
        ("[" * 99, "not valid YAML"),
        ("replicas: []", "no `kind`"),
        (slo().replace("v1", "v1alpha"), "openslo/v1"),
        (slo(goals="{target: 99.9}"), "target: write a share"),
        (slo(goals="{}"), "targetPercent"),
        (slo(goals="7"), r"spec.objectives\[0\]"),
        (slo("{duration: 30 days}"), "not a duration"),
        (slo("{duration: 1M, calendar: {timeZone: Mars}}"), "IANA"),
        (slo(goals="{op: gt, value: 5, target: 0.9}", more=LATENCY), "upper bound"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_its_cause(convert, text, phrase):
    with pytest.raises(Problem, match=phrase):
        convert(text)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="OpenSLO's own examples are not here")
def test_the_specifications_own_examples_are_imported(convert):
    found, _ = convert((SAMPLES / "occurences-slo.yaml").read_text())
    assert [(o.target, o.threshold, o.window) for o in found] == [(0.99, 0.5, 14 * 86400)]
    found, _ = convert((SAMPLES / "timeslices-slo.yaml").read_text())
    assert [(o.target, o.calendar) for o in found] == [(0.995, "month"), (0.99, "month")]
