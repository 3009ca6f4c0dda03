import pytest

from backstay.drills.runner import DRILLS
from backstay.gateway.drains import Drains
from backstay.policy.replica import Replica
from tests.support.drills import drilled, fleet

SPREAD = [
    {"node": "n1", "zone": "a", "region": "eu", "max_concurrency": 8},
    {"node": "n2", "zone": "b", "region": "eu", "max_concurrency": 8},
    {"node": "n3", "zone": "c", "region": "us", "max_concurrency": 8},
]
LIMITS = {"max_input_tokens": 8192, "per_user_concurrency": 4}
PROTECTED = {
    "limits": LIMITS,
    "lanes": [
        {"name": "short", "max_input_tokens": 2048},
        {"name": "long", "max_input_tokens": 8192, "concurrency": 3},
    ],
    "failover": {"stall_timeout": 2},
    "canary": {"interval": 3},
    "drills": {"recover_within": 7},
}
NO_RESUME = {"failover": {"stall_timeout": 2, "resume": False}}
# What switches each protection off, and what the drill must then say. Two have no setting.
OFF = {
    "pasted-manual": ({"limits": {}, "lanes": []}, "did not get 413"),
    "long-prompts": ({"lanes": []}, "for a first token"),
    "greedy-user": ({"limits": LIMITS | {"observe": True}}, "none was refused"),
    "replica-kill": (NO_RESUME, "answers were lost"),
    "replica-hang": ({"failover": {"stall_timeout": "1h"}}, "still felt it"),
    "replica-slow": ({"ejection": {"enabled": False}}, "still felt it"),
    "wrong-answers": ({"canary": {"enabled": False}}, "was not found"),
    "node-loss": (NO_RESUME, "answers were lost"),
    "zone-loss": (NO_RESUME, "answers were lost"),
    "region-loss": (NO_RESUME, "answers were lost"),
    "overload": ((Replica, "has_room", lambda *_: True), "for a first token"),
    "rolling-upgrade": ((Drains, "advise", lambda *_: None), "answers were lost|it was drained"),
}


@pytest.mark.parametrize("name", DRILLS)
def test_a_drill_passes_with_its_protection_on(name):
    result = drilled(name, fleet(*SPREAD, **PROTECTED))
    assert (result.passed, result.failures) == (True, [])
    assert result.answers > 10
    assert bool(result.answers_lost) == (name == "wrong-answers")
    assert result.recover_s <= 7


@pytest.mark.parametrize("name", DRILLS)
def test_a_drill_fails_with_its_protection_off(name, monkeypatch):
    change, said = OFF[name]
    if isinstance(change, tuple):
        monkeypatch.setattr(*change)
        change = {}
    if name == "rolling-upgrade":
        change = NO_RESUME  # which would make up for the drain
    result = drilled(name, fleet(*SPREAD, **PROTECTED | change))
    assert result.passed is False
    assert any(words in " ".join(result.failures) for words in said.split("|")), result


def test_a_hang_is_timed_and_fails_past_the_operators_recovery_time():
    config = PROTECTED | {"failover": {"stall_timeout": 5}}
    result = drilled("replica-hang", fleet(*SPREAD, **config))
    assert result.passed
    assert 5 <= result.detect_s <= result.recover_s + 0.1 < 8
    config["drills"] = {"recover_within": 7, "each": {"replica-hang": {"recover_within": 4}}}
    late = drilled("replica-hang", fleet(*SPREAD, **config))
    assert (late.passed, late.answers_lost) == (False, 0)
    assert "after 4 s" in late.failures[0]


@pytest.mark.parametrize(
    ("name", "replicas", "said"),
    [
        ("replica-kill", [{}], "one replica"),
        ("rolling-upgrade", [{}], "one replica"),
        ("zone-loss", [{}, {}], "no replica names its zone"),
        ("region-loss", [{"region": "eu"}] * 2, "every replica may be in one region"),
    ],
)
def test_a_drill_that_does_not_apply_says_why_and_does_not_pass(name, replicas, said):
    result = drilled(name, fleet(*replicas))
    assert result.passed is None
    assert said in result.summary


def test_the_zone_that_alone_serves_a_model_is_the_one_that_is_lost():
    replicas = [{"zone": zone, "models": ["big"]} for zone in "aab"]
    config = fleet(*replicas, {"zone": "c", "models": ["small"]})
    result = drilled("zone-loss", config, recover_within_s=5)
    assert result.passed is False
    assert "zone 'c'" in result.summary
    assert "unavailable" in result.failures[0]


def test_a_lane_whose_pool_has_one_replica_does_not_survive_its_kill():
    lanes = [{"name": "short", "max_input_tokens": 500}, {"name": "long", "pool": "big"}]
    result = drilled(
        "replica-kill", fleet({}, {}, {"pool": "big"}, lanes=lanes), recover_within_s=5
    )
    assert (result.passed, result.summary) == (False, "replica 'r2' was killed")


@pytest.mark.parametrize(("load", "survives"), [(3, True), (6, False)])
def test_a_zone_must_have_room_for_the_load_that_is_named(load, survives):
    config = fleet({"zone": "a", "max_concurrency": 8}, {"zone": "b", "max_concurrency": 4})
    result = drilled("zone-loss", config, load=load, recover_within_s=8)
    assert result.passed is survives
    assert "zone 'a'" in result.summary


@pytest.mark.parametrize("name", ["replica-kill", "wrong-answers"])
@pytest.mark.parametrize(
    "replicas",
    [
        [{"engine": engine} for engine in ("vllm", "sglang", "llamacpp")],
        [{"models": ["x", "y"]}, {"models": ["y", "x"], "engine": "llamacpp"}, {"models": ["y"]}],
    ],
)
def test_engines_and_models_may_be_mixed(name, replicas):
    result = drilled(name, fleet(*replicas, canary={"interval": 2}))
    assert (result.passed, result.failures) == (True, [])


def test_a_fleet_that_serves_nobody_fails_before_any_fault():
    result = drilled("replica-kill", fleet({}, {}, limits={"request_timeout": 0.1}))
    assert (result.passed, result.summary) == (False, "no fault was injected")
    assert "timeout" in result.failures[0]
