import pytest

from backstay.config.schema import Config
from backstay.config.slo import threshold_ms_below
from backstay.config.warnings import weak_settings
from backstay.ledger.totals import at_most_ms

HEAD = """replicas: [{url: 'http://a', models: [m], version: '1'}]
models: {m: {aliases: [alias]}}
tenants: {acme: {keys: k}, gold: {keys: g, provisioned: {tokens_per_second: 5}}}
"""


def slos(*each):
    return HEAD + "slos:\n" + "".join(f"  - {{name: o, {own}}}\n" for own in each)


@pytest.mark.parametrize("written", ["0.9993", "99.93%", "'99.93 %'", ".9993"])
def test_a_target_is_a_share_or_a_percentage_and_loses_nothing(load, written):
    config = load(slos(f"target: {written}"))
    assert str(Config.model_validate_json(config.model_dump_json()).slos[0].target) == "0.9993"


def test_the_thresholds_that_are_allowed_are_those_that_the_ledger_judges_exactly():
    for ms in range(1, 20_000):
        assert (threshold_ms_below(ms * 0.001) == ms) == (at_most_ms(ms * 0.001) == ms)


@pytest.mark.parametrize(
    "own",
    [
        "kind: throughput, tenant: gold",
        "kind: throughput",
        "kind: token_gap, threshold: 35ms, calendar: quarter, time_zone: Asia/Kolkata",
    ],
)
def test_a_sound_objective_loads(load, own):
    assert load(slos(f"target: 0.9, {own}")).slos[0].kind in own


@pytest.mark.parametrize(
    ("own", "phrase"),
    [
        ("target: 99.9", "target: this value cannot be used; write a share"),
        ("target: 100%", "no budget"),
        ("target: 0", "write a share"),
        ("target: 0.99999999999999999999", "15 digits"),
        ("target: 0.9, kind: first_token", "needs a threshold"),
        ("target: 0.9, threshold: 1s", "set kind"),
        ("target: 0.9, kind: token_gap, threshold: 125ms", "such as 120ms"),
        ("target: 0.9, kind: token_gap, threshold: 0.5ms", "such as 1ms"),
        ("target: 0.9, kind: token_gap, threshold: 1s, cancelled: bad", "applies to completion"),
        ("target: 0.9, window: 7d, calendar: week", "keep one"),
        ("target: 0.9, window: 401d", "longer than ledger.keep_totals (400d)"),
        ("target: 0.9, time_zone: Berlin", "IANA"),
        ("target: 0.9, time_zone: Europe", "IANA"),
        ("target: 0.9, tenant: amce", "use one of: acme, gold"),
        ("target: 0.9, kind: throughput, tenant: acme", "has `provisioned`"),
        ("target: 0.9, model: alias", "write m"),
    ],
)
def test_an_unsound_objective_is_refused_on_its_line(errors, own, phrase):
    (error,) = errors(slos(own))
    assert error.startswith("c.yaml:5: slos[0]") and phrase in error


def test_names_are_unique(errors):
    (error,) = errors(slos("target: 0.9", "target: 0.99"))
    assert "slos[1].name: this name is also given by line 5" in error


@pytest.mark.parametrize(
    ("own", "phrase"),
    [
        ("target: 93.05%", "never fire, as a burn above 14.4 needs a target above 93.06%"),
        ("target: 93.06%", None),
        ("target: 92.5%, window: 28d", "burn above 13.44"),
        ("target: 92.6%, window: 28d", None),
        ("target: 0.99, version: '2'", "no replica has the version 2"),
        ("target: 0.99, model: n", "no replica serves n"),
    ],
)
def test_an_objective_that_cannot_do_its_job_is_warned_of(load, own, phrase):
    told = [warning for warning in weak_settings(load(slos(own))) if warning.startswith("slos")]
    assert [phrase in warning for warning in told] == [True] * bool(phrase)
