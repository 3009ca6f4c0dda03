import asyncio
import itertools
import json

import pytest

from backstay.records.problem import Problem
from backstay.sim.replay import ReplaySettings, choose_model, replay
from backstay.sim.replay_tally import Tally
from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings
from backstay.sim.traces import TraceRequest

SMALL = TraceRequest(0, 20, 8)


def engine(**settings):
    return SimServer(SimSettings(token_gap_s=0.001, prefill_tokens_per_s=1e7, **settings))


async def run(server, requests, tally=None, **settings):
    return (await replay(requests, ReplaySettings(url=server.url, **settings), tally)).report()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llamacpp"])
async def test_prompts_and_answers_have_their_recorded_lengths(dialect):
    async with engine(engine=dialect, answer_tokens=5) as server:
        template_tokens = (await run(server, [TraceRequest(0, 1, 1)])).input_tokens - 1
        report = await run(server, [TraceRequest(0, 700, 30), TraceRequest(0.01, 50, 10)])
    assert (report.sent, report.completed, report.in_flight) == (2, 2, 0)
    assert (report.input_tokens, report.output_tokens) == (750 + 2 * template_tokens, 40)
    assert (report.first_token_s.count, report.total_s.count) == (2, 2)


async def test_mooncake_blocks_hit_the_prefix_cache_and_nothing_else_does():
    shared = [TraceRequest(0, 1536, 1, blocks) for blocks in [(1, 2, 3), (1, 2, 4), (5, 2, 3)]]
    unique = [TraceRequest(0, 1536, 1)] * 3
    async with engine() as server:
        first = await run(server, shared, max_in_flight=1, seed=1)
        assert first.cached_tokens == server.stats().prefix_hit_tokens
        second = await run(server, shared, max_in_flight=1, seed=2)
        third = await run(server, unique, max_in_flight=1, seed=3)
    # The engine caches whole pages, and its template's tokens are common to all.
    assert first.cached_tokens == pytest.approx(1024, abs=32)
    assert second.cached_tokens == pytest.approx(1024, abs=48)
    assert (third.cached_tokens or 0) <= 48


@pytest.mark.parametrize(
    ("fault", "refused", "broken"),
    [
        ("error", {"500": 1}, {}),
        ("cut", {}, {"no_finish": 1}),
        ("reset", {}, {"connection_lost": 1}),
        ("abort", {}, {"finish_abort": 1}),
        ("stream_error", {}, {"error_event": 1}),
    ],
)
async def test_each_failure_is_counted_under_its_cause(fault, refused, broken):
    async with engine() as server:
        server.set_fault(fault, count=1)
        report = await run(server, [SMALL] * 3)
    assert (report.completed, report.total_s.count) == (2, 2)
    assert (report.refused_by_code, report.broken_by_cause) == (refused, broken)


async def test_a_hung_engine_times_out_and_a_dead_one_is_unreachable():
    async with engine() as server:
        server.set_fault("hang")
        hung = await run(server, [SMALL], model="sim", timeout_s=0.1)
    assert hung.broken_by_cause == {"sender_timeout": 1}
    assert (await run(server, [SMALL], model="sim")).broken_by_cause == {"unreachable": 1}
    with pytest.raises(Problem, match="does not answer"):
        await run(server, [SMALL])


async def test_an_endless_load_does_not_wait_for_answers_and_can_be_watched_and_cancelled():
    tally = Tally()
    endless = (TraceRequest(i / 1000, 20, 100_000) for i in itertools.count())
    async with engine() as server:
        task = asyncio.create_task(run(server, endless, tally, max_in_flight=5))
        await until(lambda: tally.first_token.percentiles().count == 5)
        assert (tally.in_flight, tally.completed) == (5, 0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await until(lambda: server.stats().cancelled == 5)
    assert (tally.sent, tally.cancelled, tally.in_flight) == (5, 5, 0)


async def test_speed_scales_the_times_and_the_duration_ends_the_sending():
    endless = (
        TraceRequest(0 if i == 0 else 100 * 1000 ** (i - 1), 20, 1) for i in itertools.count()
    )
    async with engine() as server:
        report = await run(server, endless, speed=1000, duration_s=60)
    assert report.sent == 2
    assert report.elapsed_s >= 0.099


async def test_waiting_for_a_place_shows_as_lag_and_ends_with_the_duration():
    async with engine() as server:
        server.set_fault("hang")
        stuck = {"model": "sim", "max_in_flight": 1, "timeout_s": 0.2}
        assert (await run(server, [SMALL] * 2, **stuck)).sender_lag_s.max >= 0.19
        assert (await run(server, [SMALL] * 2, **stuck, duration_s=0.1)).sent == 1


async def test_the_key_the_listed_model_and_the_user_are_sent():
    async with engine(api_key="secret", model="org/m") as server:
        with pytest.raises(Problem, match="--api-key"):
            await choose_model(ReplaySettings(url=server.url))
        await run(server, [SMALL] * 5, api_key="secret", users=3, max_in_flight=1)
        body = json.loads(server.last_request.body)
        assert (body["model"], body["user"], server.stats().completed) == ("org/m", "user-2", 5)
        await run(server, [TraceRequest(0, 1, 1, user="ann")], api_key="secret", ignore_eos=False)
        body = json.loads(server.last_request.body)
        assert (body["user"], "ignore_eos" in body) == ("ann", False)
