from typing import get_args

import pytest

from backstay.config.drills import DrillName
from backstay.drills.layout import Layout
from backstay.drills.runner import DRILLS
from backstay.records.problem import Problem
from tests.support.drills import fleet


def test_the_copy_keeps_the_shape_and_settings_and_nothing_private():
    config = fleet(
        {"api_key": "private", "url": "https://private.invalid", "zone": "a", "version": "v1"},
        tenants={"private": {"keys": ["private"]}},
        models={"m": {"tokenizer": "private/name", "fallback": {"message": "Busy."}}},
        admin={"token": "private"},
        state="/private",
        limits={"per_user_concurrency": 3},
        failover={"stall_timeout": 7},
    )
    twin = Layout(config, is_shrunk=True).twin({"r0": "http://127.0.0.1:9"})
    assert "private" not in twin.model_dump_json()
    assert (twin.limits, twin.failover) == (config.limits, config.failover)
    assert twin.models["m"].fallback.message == "Busy."
    assert [(r.name, r.zone, r.version, r.models) for r in twin.replicas] == [
        ("r0", "a", "v1", ["m"])
    ]


def test_large_replicas_shrink_in_proportion_unless_a_load_is_named():
    config = fleet({"max_concurrency": 256}, {"max_concurrency": 128})
    assert Layout(config, is_shrunk=True).slots == {"r0": 32, "r1": 16}
    assert Layout(config, is_shrunk=False).slots == {"r0": 256, "r1": 128}


def test_a_fleet_too_large_to_simulate_is_refused():
    with pytest.raises(Problem, match="at most 200 replicas"):
        Layout(fleet(*[{}] * 201), is_shrunk=True)


def test_the_config_can_name_every_drill():
    assert tuple(DRILLS) == get_args(DrillName)
