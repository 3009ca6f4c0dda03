import asyncio
import ssl

import httpx
import pytest
import trustme

from backstay.records.problem import Problem
from backstay.sim.connection import MAX_BODY_BYTES, Connection
from backstay.sim.scheduler import Scheduler
from backstay.sim.server import SimServer
from backstay.sim.settings import ENGINES, SimSettings
from tests.sim.calls import events_of, finishes_of, running, until


async def exchange(sim, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", sim.server.port)
    writer.write(data)
    reply = await reader.read()
    writer.close()
    return reply


@pytest.mark.parametrize("stream", [False, True])
async def test_callers_who_leave_free_their_slots_and_places_at_once(stream):
    async with running(slots=2, token_gap_s=600) as sim:
        callers = [await sim.send_raw(stream=stream) for _ in range(5)]
        await until(lambda: sim.stats().waiting == 3)
        for _, writer in callers:
            writer.close()
        await until(lambda: sim.stats().cancelled == 5)
        stats = (await sim.http.get("/sim/stats")).json()
    assert [stats[key] for key in ("running", "waiting", "kv_tokens_used")] == [0, 0, 0]
    assert (stats["peak_running"], stats["peak_waiting"], stats["completed"]) == (2, 3, 0)


async def test_preempted_answers_come_out_the_same():
    asks = [[{"role": "user", "content": f"question {n}"}] for n in range(6)]
    async with running(context_tokens=128, kv_tokens=192) as sim:
        alone = [await sim.text(messages=ask) for ask in asks]
        sim.set_fault("livelock")
        together = asyncio.gather(*(sim.text(messages=ask) for ask in asks))
        await until(lambda: sim.stats().requests == 12)
        sim.server.clear_fault()
        assert await together == alone
        assert sim.stats().preemptions > 0
        assert sim.stats().peak_kv_tokens_used == 192


async def test_a_kill_resets_callers_and_a_restart_is_fresh_on_the_same_port():
    async with running(token_gap_s=0.002) as sim:
        url = sim.server.url
        reader, writer = await sim.send_raw(stream=True, ignore_eos=True)
        await until(lambda: sim.stats().generated_tokens)
        await sim.server.kill()
        with pytest.raises(ConnectionResetError):
            await reader.read()
        writer.close()
        with pytest.raises(httpx.ConnectError):
            await sim.post()
        await sim.server.start()
        assert await sim.text(max_tokens=2, user="second life")
        assert (sim.server.url, sim.stats().requests) == (url, 1)
        assert b"second life" in sim.server.last_request.body


@pytest.mark.parametrize("engine", ENGINES)
async def test_stopping_ends_answers_as_the_engine_does(engine):
    async with running(engine=engine, token_gap_s=0.002) as sim:
        stream = await sim.open_stream()
        await sim.server.stop()
        await stream.aread()
    assert finishes_of(events_of(stream)) == ([] if engine == "llamacpp" else ["abort"])


@pytest.mark.parametrize("engine", ENGINES)
async def test_while_loading_vllm_refuses_connections_and_the_others_answer_503(engine):
    async with running(engine=engine, load_s=600) as sim:
        if engine == "vllm":
            with pytest.raises(httpx.ConnectError):
                await sim.post()
        else:
            assert (await sim.post()).status_code == 503


@pytest.mark.parametrize("engine", ENGINES)
async def test_loading_ends(engine):
    async with running(engine=engine, load_s=0.02) as sim, asyncio.timeout(30):
        while not sim.stats().completed:
            await asyncio.gather(sim.post(), return_exceptions=True)
    assert sim.stats().completed == 1


async def test_an_idle_engine_holds_no_task_and_plans_no_step(monkeypatch):
    tasks, plans = asyncio.all_tasks(), []
    async with running() as sim:
        await sim.text()
        monkeypatch.setattr(Scheduler, "plan", lambda self: plans.append(self))
        for _ in range(10):
            await sim.http.get("/health")
        assert (asyncio.all_tasks(), plans) == (tasks, [])


async def test_pipelined_requests_are_answered_and_the_idle_connection_is_closed():
    async with running(idle_timeout_s=0.01) as sim:
        assert (await exchange(sim, b"GET /health HTTP/1.1\r\n\r\n" * 3)).count(b"200 OK") == 3


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"nonsense\r\n\r\n", b"400"),
        (b"POST /tokenize HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1), b"413"),
    ],
)
async def test_bad_http_is_refused_and_closed(data, status):
    async with running() as sim:
        assert (await exchange(sim, data)).split()[1] == status


@pytest.mark.parametrize("remote_control", [False, True])
async def test_other_hosts_reach_the_controls_only_when_allowed(monkeypatch, remote_control):
    monkeypatch.setattr(Connection, "is_loopback", False)
    async with running(remote_control=remote_control) as sim:
        assert (await sim.http.get("/sim/stats")).status_code == (200 if remote_control else 403)


async def test_a_web_page_cannot_set_a_fault():
    async with running() as sim:
        headers = {"origin": "https://page.example"}
        reply = await sim.http.post("/sim/fault", json={"fault": "hang"}, headers=headers)
    assert reply.status_code == 403


async def test_it_serves_tls(tmp_path):
    authority, trust, pem = trustme.CA(), ssl.create_default_context(), tmp_path / "server.pem"
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    async with (
        httpx.AsyncClient(verify=trust, trust_env=False) as http,
        SimServer(SimSettings(), ssl_certfile=pem, ssl_keyfile=pem) as server,
    ):
        assert (await http.get(f"{server.url}/health")).is_success
        await server.kill()
        with pytest.raises(httpx.TransportError):
            await http.get(f"{server.url}/health")


async def test_a_port_in_use_is_a_problem():
    async with running() as sim:
        with pytest.raises(Problem, match="already in use"):
            await SimServer(SimSettings(), port=sim.server.port).start()


@pytest.mark.parametrize(
    "bad", [{"engine": "other"}, {"slots": 0}, {"kv_tokens": 5}, {"token_gap_s": float("nan")}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(Problem, match=next(iter(bad))):
        SimSettings(**bad)
