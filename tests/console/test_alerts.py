import asyncio
import contextlib
import logging
import time
from types import SimpleNamespace

import pytest

from backstay.config.schema import Config
from backstay.console.alerts import AlertsFeature
from backstay.console.control import Control
from backstay.ledger.alerting import watched
from backstay.records.problem import Problem
from backstay.storage.state import StateFolder
from tests.console.samples import gateway_status
from tests.support.gateway import until
from tests.support.ledger import ended, filled
from tests.support.receiver import webhook

BURN, DOWN, UNUSABLE = "BackstayBudgetBurn", "BackstayGatewayDown", "BackstayLedgerUnusable"


@pytest.fixture
def world(tmp_path):
    (tmp_path / "journal").mkdir()
    with webhook() as hook:
        yield SimpleNamespace(hook=hook, state=tmp_path, now=time.time(), gateway=gateway_status())


@contextlib.asynccontextmanager
async def control_process(world):
    async def ask_gateway():
        return world.gateway

    receiver = {"url": f"{world.hook.url}/SECRET?key=SECRET", "token": "SECRET-TOKEN"}
    alerts = {"receivers": {"hook": receiver}, "interval": "1h"}
    config = Config(replicas=[{"url": world.hook.url}], alerts=alerts)
    world.control = Control(config, StateFolder(world.state), b"", ask_gateway)
    feature = AlertsFeature(world.control, lambda: world.now)
    delivering = asyncio.create_task(feature._courier.run())

    async def after(seconds):
        """Evaluate, and deliver all that is due."""
        world.now += seconds
        await feature.evaluate()
        courier = feature._courier
        await until(
            lambda: (
                not courier._busy
                and all(m.due_s > world.now for m in courier.book.owed(config.alerts))
            )
        )

    await after(0)
    try:
        yield feature, after
    finally:
        delivering.cancel()


def burn(world):
    records = [ended(world.now - 1, outcome="bad", reason="timeout") for _ in range(10)]
    filled(world.state, records).close()


async def test_a_restart_repeats_no_alert_and_still_resolves_it(world):
    burn(world)
    async with control_process(world):
        assert world.hook.told(BURN) == ["firing", "firing"]
        assert [w for w in world.control.warnings.values() if "a page is firing for on-call" in w]
    async with control_process(world) as (feature, after):
        await after(3600)
        assert not world.control.warnings
        await after(7 * 3600)
        report = await feature.report()
    assert [(body["severity"], body["status"]) for body in world.hook.taken] == [
        ("page", "firing"),
        ("ticket", "firing"),
        ("page", "resolved"),
        ("ticket", "resolved"),
    ]
    assert world.hook.taken[0]["id"] == world.hook.taken[2]["id"]
    assert not report.firing and [alert.severity for alert in report.recent] == ["ticket", "page"]


async def test_a_refused_alert_is_retried_after_a_restart_and_no_secret_is_shown(world, caplog):
    caplog.set_level(logging.INFO)
    world.hook.status, world.gateway = 503, None
    async with control_process(world) as (feature, after):
        await after(20)
        await after(1)
        shown = f"{await feature.report()} {world.control.warnings}"
    assert "hook has missed an alert: it answered 503" in shown
    world.hook.status = 200
    async with control_process(world) as (_, after):
        await after(2)
    assert world.hook.told(DOWN) == ["firing"] and len(world.hook.tries) == 3
    assert len({headers["idempotency-key"] for _, headers in world.hook.tries}) == 1
    path, headers = world.hook.tries[0]
    assert (path, headers["authorization"]) == ("/SECRET?key=SECRET", "Bearer SECRET-TOKEN")
    assert not watched.load(world.state).alerts.receivers
    assert "SECRET" not in shown + caplog.text
    assert not any(b"SECRET" in f.read_bytes() for f in world.state.iterdir() if f.is_file())


async def test_a_gateway_is_down_only_after_the_grace_and_its_silence_clears_no_burn(world):
    burn(world)
    async with control_process(world) as (_, after):
        world.gateway = None
        await after(3600)
        await after(19)
        assert not world.hook.told(DOWN)
        await after(1)
        assert world.hook.told(DOWN) == ["firing"] and "resolved" not in world.hook.told(BURN)
        world.gateway = gateway_status()
        await after(1)
    assert world.hook.told(DOWN) == ["firing", "resolved"] and "resolved" in world.hook.told(BURN)


async def test_a_damaged_ledger_is_one_alert_across_restarts_until_it_is_mended(world):
    (world.state / "ledger.sqlite").write_bytes(b"junk" * 2000)
    async with control_process(world) as (feature, after):
        await after(20)
        assert [family.name for family in await feature.collect()] == ["backstay_alerts_firing"]
    async with control_process(world) as (_, after):
        (world.state / "ledger.sqlite").unlink()
        await after(1)
    assert world.hook.told(UNUSABLE) == ["firing", "resolved"]
    assert "not a database" in world.hook.taken[0]["summary"]


async def test_alerts_go_out_once_when_nothing_can_be_read_or_written(world):
    for name in ("ledger.sqlite", "alerts.json"):
        (world.state / name).mkdir()
    async with control_process(world) as (_, after):
        await after(20)
        await after(20)
    assert world.hook.told(UNUSABLE) == ["firing"]
    assert any("a restart may repeat alerts" in w for w in world.control.warnings.values())


async def test_lost_records_are_an_alert_until_none_is_lost_for_five_minutes(world):
    async with control_process(world) as (_, after):
        world.gateway = gateway_status(records_lost=3)
        await after(1)
        await after(299)
        assert world.hook.told("BackstayRecordsLost") == ["firing"]
        await after(1)
    assert world.hook.told("BackstayRecordsLost") == ["firing", "resolved"]


async def test_a_test_alert_tells_how_delivery_went_and_clears_by_itself(world):
    async with control_process(world) as (feature, after):
        alert = await feature.test("<!channel>")
        assert alert.deliveries["hook"].settled == "firing"
        assert "&lt;!channel&gt;" in world.hook.taken[0]["text"]
        with pytest.raises(Problem, match="printable"):
            await feature.test("a\x00")
        await after(120)
    assert world.hook.told("BackstayTest") == ["firing", "resolved"]
