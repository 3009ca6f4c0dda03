from fractions import Fraction

import pytest

from backstay.config.burn_rules import BurnRule, burn_rules, cautions, span
from backstay.config.load import load_config
from backstay.config.slo import Objective
from backstay.records.problem import Problem


def objective(target=0.999, **changes):
    return Objective(name="o", target=target, **changes)


def test_thirty_days_give_the_usual_four_rules():
    rules = [(r.severity, span(r.long_s), span(r.short_s), r.burn) for r in burn_rules(objective())]
    assert rules == [
        ("page", "1h", "5m", Fraction("14.4")),
        ("page", "6h", "30m", 6),
        ("ticket", "1d", "2h", 3),
        ("ticket", "3d", "6h", 1),
    ]


@pytest.mark.parametrize(
    ("period", "burn"),
    [({"window": "28d"}, "13.44"), ({"calendar": "week"}, "3.36"), ({"calendar": "month"}, "14.4")],
)
def test_the_burn_follows_from_the_period(period, burn):
    assert burn_rules(objective(**period))[0].burn == Fraction(burn)


def test_no_long_window_outlasts_the_period():
    assert [span(r.long_s) for r in burn_rules(objective(window="1d"))] == ["1h", "6h", "1d"]
    (only,) = burn_rules(objective(window="10m"))
    assert (only.long_s, only.short_s) == (600, 60)
    assert "burn below 1" in next(cautions(objective(window="1d")))


def test_a_rule_that_can_never_fire_is_named():
    (caution,) = cautions(objective(0.93))
    assert "1h page can never fire" in caution and "93.06%" in caution
    assert not list(cautions(objective(0.9306)))


@pytest.mark.parametrize(
    ("good", "bad", "target", "fires"),
    [(18, 2, "0.95", False), (48, 2, "0.98", False), (2, 3, "0.95", True), (8, 2, "0.9", False)],
)
def test_a_burn_must_be_strictly_above_the_limit(good, bad, target, fires):
    rule = BurnRule("page", 3600, 300, Fraction(2), 2 * (1 - Fraction(target)))
    assert rule.is_exceeded(good, bad) == fires


@pytest.mark.parametrize(
    "url", ["ftp://h/SECRET", "SECRET", "http://h:99999/SECRET", "http://h/SECRET x"]
)
def test_a_receivers_bad_url_is_refused_and_not_quoted(tmp_path, url):
    path = tmp_path / "c.yaml"
    path.write_text(f"alerts:\n  receivers:\n    a: {{url: '{url}'}}\n")
    with pytest.raises(Problem, match=r"3: alerts\.receivers\.a\.url: .*write an http") as raised:
        load_config(path, replicas=["http://127.0.0.1:8000"])
    assert "SECRET" not in str(raised.value)
