import json
import time

import msgspec
import pytest

from backstay.console import tiers
from backstay.console.control import Control
from backstay.ledger import drills
from backstay.records.drill import DrillResult
from backstay.records.request import AttemptRecord
from backstay.records.verdict import Verdict
from backstay.storage.state import StateFolder
from tests.console.samples import gateway_status, replica_status
from tests.planning.samples import config_of, replica
from tests.support.ledger import ended, filled

PATHS = "eu/a/1", "eu/b/2"


def minute(ago, name, requests, tokens):
    """Requests that together fill most of one minute."""
    end_s = time.time() // 60 * 60 - 60 * ago + 59.5
    attempts = [AttemptRecord(name, Verdict.OK)]
    return [
        ended(end_s, duration_s=59.0, output_tokens=tokens, attempts=attempts)
        for _ in range(requests)
    ]


@pytest.fixture
def fleet(tmp_path):
    controls = []

    def make(records=(), rate=None):
        filled(tmp_path, records).close()
        status = gateway_status(
            replicas=[replica_status(n, max_concurrency=2) for n in ("r0", "r1")]
        )

        async def ask():
            return status

        config = config_of(*(replica(path, rate) for path in PATHS))
        controls.append(control := Control(config, StateFolder(tmp_path), b"", ask))
        feature = tiers.TiersFeature(control)

        async def get(**query):
            return json.loads((await feature.report(**query)).body)

        return get, control, status

    yield make
    for control in controls:
        control._database.close()


async def test_a_fleet_with_no_traffic_is_unknown_except_where_nothing_would_be_left(fleet):
    get, *_ = fleet()
    found = await get()
    assert found["survives"] == {"node": None, "zone": None, "region": False}
    assert (found["tier"], "unknown" in found["summary"]) == (None, True)


async def test_capacity_and_peak_load_are_measured(fleet):
    get, *_ = fleet(minute(3, "r0", 2, 3000) + minute(2, "r1", 2, 2400))
    (model,) = (await get())["models"]
    assert (model["load_tokens_per_second"], model["capacity_tokens_per_second"]) == (100, 180)
    assert (model["tier"], model["losses"]["zone"]["shortfall_tokens_per_second"]) == ("none", 20)


async def test_a_replica_never_seen_full_can_prove_a_tier_and_not_disprove_it(fleet):
    get, *_ = fleet(minute(3, "r0", 1, 3000) + minute(2, "r1", 1, 2400))
    assert (await get())["tier"] is None
    assert (await get(load=["40"]))["tier"] == "zone"


async def test_a_replica_that_is_out_stops_counting_once_the_cached_verdict_is_old(
    fleet, monkeypatch
):
    monkeypatch.setattr(tiers, "REPORT_S", 1000)
    get, _, status = fleet(minute(2, "r0", 1, 600), rate=100)
    assert (await get())["tier"] == "zone"
    status.replicas[1].exclusions = {"drain": "drained"}
    assert (await get())["tier"] == "zone"
    monkeypatch.setattr(tiers, "REPORT_S", 0)
    found = await get()
    assert (found["tier"], found["warnings"][0].endswith("now: r1")) == ("none", True)


async def test_a_reload_is_seen_at_once(fleet):
    get, control, _ = fleet(minute(2, "r0", 1, 600), rate=100)
    assert (await get())["tier"] == "zone"
    control.config = config_of(*(replica(path, 5) for path in PATHS))
    assert (await get())["tier"] == "none"


@pytest.mark.parametrize(
    ("name", "passed", "warns"),
    [("zone-loss", True, False), ("zone-loss", False, True), ("overload", True, True)],
)
async def test_only_a_failover_drill_that_passed_ends_the_warning(fleet, name, passed, warns):
    get, control, _ = fleet()
    fields = {"time_s": time.time(), "name": name, "target": "simulated", "passed": passed}
    fields |= {"answers": 9, "answers_lost": 0, "detect_s": 1, "recover_s": 1}
    await control.write(lambda ledger: drills.store(ledger, msgspec.convert(fields, DrillResult)))
    assert any("failover drill" in warning for warning in (await get())["warnings"]) == warns
