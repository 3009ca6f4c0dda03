import asyncio
import contextlib
import json
import time

import pytest

from backstay.gateway import canaries as sending
from backstay.sim.language import Writer
from backstay.sim.refusal import Refusal
from backstay.sim.settings import ENGINES
from tests.support.gateway import until

OFTEN = {"interval": "50ms"}


def canaries(gateway):
    return [replica.canary for replica in gateway.status().replicas]


def out(gateway):
    return "".join(replica.name for replica in gateway.status().replicas if replica.exclusions)


async def watched(lab, count=3, canary=OFTEN, **settings):
    sims = [await lab.sim(**settings) for _ in range(count)]
    gateway = await lab.gateway(*sims, canary=canary)
    await until(lambda: all(each.state == "good" for each in canaries(gateway)))
    return gateway, sims


async def more_canaries(gateway, count=4):
    wanted = [each.answered + count for each in canaries(gateway)]
    await until(
        lambda: all(c.answered >= n for c, n in zip(canaries(gateway), wanted, strict=True))
    )


async def servers(gateway):
    return {(await gateway.chat()).headers["x-backstay-replica"] for _ in range(9)}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("fault", ["wrong", "garbage"])
async def test_a_corrupted_replica_is_taken_out_and_returns_once_mended(lab, engine, fault):
    gateway, sims = await watched(lab, engine=engine)
    sims[1].set_fault(fault)
    await until(lambda: canaries(gateway)[1].quarantines)
    assert await servers(gateway) == {"a", "c"}
    sims[1].clear_fault()
    await until(lambda: not out(gateway))
    assert await servers(gateway) == {"a", "b", "c"}


async def test_status_and_the_log_give_a_window_that_holds_every_wrong_answer(lab, caplog):
    gateway, sims = await watched(lab, 2, canary={"interval": "1h"})
    sims[1].set_fault("wrong")
    assert await servers(gateway) == {"a", "b"}
    gateway.gateway.canaries.ask_now(list(gateway.gateway._traffic.fleet.links.values())[1])
    await until(lambda: canaries(gateway)[1].quarantines)
    window = canaries(gateway)[1].served_wrong
    served = [record.time_s for record in gateway.records if record.attempts[-1].replica == "b"]
    assert window.from_s <= min(served) <= max(served) <= window.until_s <= time.time() + 0.01
    for said in (caplog.text, gateway.status().warnings[0]):
        assert "replica 'b' is quarantined" in said and "may be wrong" in said


async def test_a_request_running_on_a_grossly_wrong_replica_is_moved(lab):
    gateway, sims = await watched(lab, 2, answer_tokens=100_000)
    replies = [gateway.chat(), gateway.chat()]
    await until(lambda: [r.requests_in_flight for r in gateway.status().replicas] == [1, 1])
    sims[1].set_fault("wrong")
    await until(lambda: [r.requests_in_flight for r in gateway.status().replicas] == [2, 0])
    for reply in replies:
        reply.cancel()


async def test_the_only_replica_serves_while_fluent_and_not_while_degenerate(lab):
    gateway, (sim,) = await watched(lab, 1)
    sim.set_fault("wrong")
    await until(lambda: canaries(gateway)[0].state == "wrong")
    assert await servers(gateway) == {"a"} and "too few" in gateway.status().warnings[0]
    sim.set_fault("garbage")
    await until(lambda: out(gateway))
    assert not gateway.status().ready and (await gateway.chat()).status_code == 503


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(("count", "removed"), [(2, ""), (3, "a")])
async def test_a_change_at_a_restart_needs_a_majority(lab, engine, count, removed):
    gateway, sims = await watched(lab, count, engine=engine)
    await sims[0].kill()
    await until(lambda: gateway.status().replicas[0].state == "down")
    sims[0].set_fault("wrong")
    await sims[0].start()
    await more_canaries(gateway)
    assert out(gateway) == removed and len(gateway.status().warnings) == 1


async def test_replicas_of_another_version_are_not_peers(lab):
    sims = [await lab.sim() for _ in range(3)]
    sims[2].set_fault("wrong")
    gateway = await lab.gateway(*sims[:2], {"url": sims[2].url, "version": "2"}, canary=OFTEN)
    await more_canaries(gateway)
    assert (out(gateway), gateway.status().warnings) == ("", [])


@pytest.mark.parametrize("fault", ["error", "queue_full", "reset", "livelock"])
async def test_a_replica_that_cannot_answer_is_unknown_and_stays(lab, fault, monkeypatch):
    gateway, sims = await watched(lab)
    monkeypatch.setattr(sending, "TIMEOUT_S", 0.1)
    sims[0].set_fault(fault)
    await until(lambda: canaries(gateway)[0].unanswered >= 4 and canaries(gateway)[0].reason)
    assert (canaries(gateway)[0].state, out(gateway)) == ("unknown", "")
    assert gateway.status().replicas[0].breaker == "closed"


async def test_an_engine_of_no_known_kind_is_sent_nothing(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, canary=OFTEN)
    await until(lambda: "might load a model" in canaries(gateway)[0].reason)
    assert engine.seen == []


@pytest.mark.parametrize("engine", ENGINES)
async def test_canaries_pass_the_prefix_cache_and_leave_no_record(lab, engine):
    gateway, (sim,) = await watched(lab, 1, engine=engine)
    first = json.loads(sim.last_request.body)
    await more_canaries(gateway)
    last = json.loads(sim.last_request.body)
    assert first.get("cache_prompt") is False or first["cache_salt"] != last["cache_salt"]
    assert gateway.records == []


async def test_canaries_are_on_by_default_and_can_be_switched_off(lab):
    await watched(lab, 1, canary={})
    sim = await lab.sim()
    gateway = await lab.gateway(sim, canary={**OFTEN, "enabled": False})
    await gateway.chat()
    assert canaries(gateway) == [None] and b"messages" in sim.last_request.body


async def test_a_thousand_canaries_on_busy_drifting_replicas_quarantine_none(lab, caplog):
    """The requests come and go, so canaries meet both busy and idle replicas."""
    gateway, _ = await watched(lab, 4, canary={"interval": "10ms"}, logprob_drift=0.1)
    drifted = set()

    async def load():
        while True:
            await asyncio.gather(*(gateway.chat(min_tokens=100) for _ in range(8)))
            await asyncio.sleep(0.03)

    loading = asyncio.create_task(load())
    while sum(each.answered for each in canaries(gateway)) < 1000:
        await asyncio.sleep(0.005)
        drifted |= {each.difference for each in canaries(gateway)}
    loading.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await loading
    assert len(drifted) > 100 and max(filter(None, drifted)) > 0.05
    assert [(c.quarantines, c.served_wrong) for c in canaries(gateway)] == [(0, None)] * 4
    assert "canary" not in caplog.text


async def test_a_slight_corruption_is_confirmed_on_a_replica_that_is_never_idle(lab, monkeypatch):
    real = Writer.next

    def slightly_wrong(writer, fault="", drift=0):
        token = real(writer, "", drift)
        return token._replace(logprob=token.logprob - 0.05) if fault == "wrong" else token

    async def call():
        while not canaries(gateway)[1].quarantines:
            assert (await gateway.chat(min_tokens=100)).status_code == 200

    monkeypatch.setattr(Writer, "next", slightly_wrong)
    gateway, sims = await watched(lab)
    await more_canaries(gateway)
    callers = asyncio.gather(*(call() for _ in range(24)))
    await until(lambda: all(r.requests_in_flight > 2 for r in gateway.status().replicas))
    sims[1].set_fault("wrong")
    await asyncio.wait_for(callers, 60)
    assert [each.state for each in canaries(gateway)] == ["good", "wrong", "good"]


async def test_an_engine_that_cannot_write_its_null_logprobs_is_judged_by_its_text(
    lab, monkeypatch
):
    real = Writer.next

    def strict(writer, fault="", drift=0):
        if fault == "garbage" and writer._style.top_logprobs:
            raise Refusal(500, "Out of range float values are not JSON compliant: nan")
        return real(writer, fault, drift)

    monkeypatch.setattr(Writer, "next", strict)
    gateway, sims = await watched(lab, 2)
    sims[0].set_fault("garbage")
    await until(lambda: canaries(gateway)[0].quarantines)
    assert "degenerate" in canaries(gateway)[0].reason


async def test_a_window_is_recorded_when_it_opens_and_when_the_gateway_stops_watching(lab):
    gateway, (sim,) = await watched(lab, 1)
    taints = []
    gateway.gateway.canaries.record = taints.append
    sim.set_fault("wrong")
    await until(lambda: taints)
    await more_canaries(gateway)
    await gateway.gateway.canaries.stop()
    opened, ended = taints
    assert (opened.replica, opened.identity.model, opened.until_s) == ("a", "sim", None)
    assert ended.was_cut_short and opened.from_s == ended.from_s < ended.until_s


async def test_the_time_that_canaries_take_on_an_idle_replica_is_counted(lab):
    gateway, _ = await watched(lab, count=1)
    await more_canaries(gateway)
    (counted,) = canaries(gateway)
    assert counted.sent == counted.answered
    assert counted.alone_s > counted.shared_s == 0
