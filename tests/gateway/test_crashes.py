import asyncio
import json
import subprocess

import httpx
import pytest

from backstay.policy import poison
from tests.support.gateway import chat_body, code, until
from tests.support.scripted import DONE, event
from tests.support.serve import BACKSTAY, serve

TENANTS = {name: {"keys": [name]} for name in "tu"}
KEY = {"x-api-key": "t"}


async def crashable(lab, count):
    sims = [await lab.sim(token_gap_s=0.01, answer_tokens=60) for _ in range(count)]
    for sim in sims:
        sim.set_fault("crash", match="POISON")
    return sims


def down(gateway):
    return sum(replica.state == "down" for replica in gateway.status().replicas)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_crashes_engines_takes_down_two_of_five_and_no_innocent(lab, stream):
    sims = await crashable(lab, 5)
    gateway = await lab.gateway(*sims, tenants=TENANTS, each={"max_concurrency": 64})
    innocents = [gateway.chat(f"Q {n}", stream=n % 2 == 0, headers=KEY) for n in range(50)]
    await until(lambda: sum(sim.stats().requests for sim in sims) >= 50)
    for _ in range(3):
        reply = await gateway.chat("POISON", stream=stream, headers=KEY)
        assert code(reply) == (422, "request_quarantined")
    await asyncio.gather(*innocents)
    assert [record.outcome for record in gateway.records].count("good") == 50
    assert (down(gateway), len(gateway.status().quarantined)) == (2, 1)


async def test_a_quarantine_is_for_one_tenant_and_can_be_cleared(lab):
    sims = await crashable(lab, 3)
    gateway = await lab.gateway(*sims, tenants=TENANTS)
    assert (await gateway.chat("POISON", headers=KEY)).status_code == 422
    assert down(gateway) == 2
    for sim in sims:
        sim.clear_fault()
    assert (await gateway.chat("POISON", headers={"x-api-key": "u"})).status_code == 200
    assert (await gateway.chat("POISON", headers=KEY)).status_code == 422
    gateway.gateway.pardon(gateway.status().quarantined[0].fingerprint)
    assert (await gateway.chat("POISON", headers=KEY)).status_code == 200
    assert gateway.records[0].outcome == "bad"


async def test_resets_by_engines_that_stay_up_quarantine_nothing(lab):
    sims = [await lab.sim() for _ in range(3)]
    gateway = await lab.gateway(*sims)
    for sim in sims[:2]:
        sim.set_fault("reset", after_tokens=0)
    assert (await gateway.chat()).status_code == 200
    assert gateway.status().quarantined == []


def test_the_loss_of_a_whole_node_is_no_crash_and_a_quarantine_ends():
    assert poison.was_crash(10, 10.2, [3])
    assert not poison.was_crash(10, 10.2, [10.1, 10.3])
    quarantine = poison.Quarantine()
    quarantine.add("t", b"{}", 0)
    assert [quarantine.left_s("t", b"{}", now) for now in (599, 600)] == [1, 0]


async def test_an_operator_can_list_and_clear_it(lab):
    sims = await crashable(lab, 3)

    def operate():
        with serve({"replicas": [sim.url for sim in sims]}) as served:

            def command(*flags):
                arguments = [*BACKSTAY, "quarantine", "--state", served.state, *flags]
                return subprocess.run(arguments, capture_output=True, text=True)

            url = f"{served.url}/v1/chat/completions"
            assert httpx.post(url, json=chat_body("POISON"), trust_env=False).status_code == 422
            (entry,) = json.loads(command("--json").stdout)
            assert entry["fingerprint"] in command().stdout
            assert command("--clear", "nonsense").returncode == 2
            assert "No request" in command("--clear", entry["fingerprint"]).stdout

    await asyncio.to_thread(operate)


async def test_a_lone_flowing_stream_survives_two_kills(lab):
    sims = [await lab.sim(token_gap_s=0.005, answer_tokens=200) for _ in range(3)]
    gateway = await lab.gateway(*sims)
    reply = gateway.chat(stream=True)
    for _ in range(2):
        (busy,) = await until(lambda: [s for s in sims if s.stats().generated_tokens > 5])
        sims.remove(busy)
        await busy.kill()
    await reply
    assert (gateway.records[0].outcome, gateway.status().quarantined) == ("good", [])


@pytest.mark.parametrize("stream", [False, True])
async def test_vllms_error_for_a_dead_engine_is_a_crash_although_its_server_lives_on(lab, stream):
    died = {"error": {"message": "EngineCore encountered an issue. See above.", "code": 500}}

    async def vllm():
        def answer(exchange):
            engine.health = 503
            exchange.stream(event(died), DONE) if stream else exchange.reply(died, 500)

        engine = await lab.scripted(answer)
        return engine

    engines = [await vllm() for _ in range(4)]
    gateway = await lab.gateway(*engines, each={"engine": "vllm"})
    assert code(await gateway.chat(stream=stream)) == (422, "request_quarantined")
    assert down(gateway) == 2 == sum(len(engine.seen) for engine in engines)
