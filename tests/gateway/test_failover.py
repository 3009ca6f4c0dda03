import asyncio
import itertools
from dataclasses import replace

import pytest

from backstay.gateway import request as request_module
from backstay.policy import scheduler as scheduler_module
from tests.support import judge
from tests.support.breaks import ENGINES, break_once, fleet
from tests.support.gateway import CHAT, events, text_of, until
from tests.support.scripted import DONE, delta

USAGE = {"stream_options": {"include_usage": True}}


async def broken_once(gateway, sims, body, fault="cut", after=5, path=CHAT, headers=None):
    reply = await break_once(sims, lambda: gateway.post(path, body, headers), fault, after)
    return judge.hear(reply.text)


async def test_the_judge_accepts_sampled_answers_and_sees_one_lost_character(lab):
    sims, gateway = await fleet(lab)
    for kind in judge.KINDS:
        body = judge.request(kind)
        heard = judge.hear((await gateway.post(CHAT, body)).text)
        assert judge.is_whole(kind, body, heard, sims[0].settings)
        spoilt = replace(heard, text=heard.text[1:], arguments=heard.arguments[1:])
        assert not judge.is_whole(kind, body, spoilt, sims[0].settings)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", judge.KINDS)
async def test_an_answer_broken_at_any_token_equals_the_uncut_one(lab, engine, kind):
    sims, gateway = await fleet(lab, engine)
    body = judge.request(kind, temperature=0, **USAGE)
    uncut = judge.hear((await gateway.post(CHAT, body)).text)
    for after in range(uncut.usage["completion_tokens"] - 1):
        heard = await broken_once(
            gateway, sims, body, ("cut", "abort", "stream_error")[after % 3], after
        )
        assert replace(heard, ids=None, usage=None) == replace(uncut, ids=None, usage=None)
        assert len(heard.ids) == 1
        for key in ("prompt_tokens", "completion_tokens"):
            assert heard.usage[key] == uncut.usage[key]
        record = gateway.records[-1]
        assert record.outcome == "good"
        assert len(record.attempts) in ((2, 4) if kind == "reasoning" else (2,))
        assert record.output_tokens == uncut.usage["completion_tokens"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", ["text", "tool call", "reasoning"])
async def test_a_sampled_answer_goes_on_from_exactly_what_was_sent(lab, engine, kind):
    sims, gateway = await fleet(lab, engine)
    for after in range(1, 30):
        body = judge.request(kind, f"Question {after}")
        heard = await broken_once(gateway, sims, body, after=after)
        assert judge.is_whole(kind, body, heard, sims[0].settings)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("limit", [{}, {"max_tokens": 9}])
async def test_a_completion_goes_on_and_keeps_to_its_limit(lab, engine, limit):
    sims, gateway = await fleet(lab, engine)
    body = {"prompt": "Once", "stream": True, "temperature": 0, **limit}
    uncut = judge.hear((await gateway.post("/v1/completions", body)).text)
    for after in range(1, 9):
        heard = await broken_once(gateway, sims, body, after=after, path="/v1/completions")
        assert (heard.text, heard.finishes) == (uncut.text, uncut.finishes)


async def test_it_survives_a_second_failure_and_says_that_it_was_resumed(lab):
    sims, gateway = await fleet(lab, count=3)
    body = judge.request("text", temperature=0, max_tokens=25)
    uncut = judge.hear((await gateway.post(CHAT, body)).text)
    for sim in sims:
        sim.set_fault("cut", after_tokens=10)
    reply = await gateway.post(CHAT, body)
    assert (judge.hear(reply.text).text, judge.hear(reply.text).finishes) == (
        uncut.text,
        ["length"],
    )
    assert reply.text.count(": resumed, x-backstay-replica: ") == gateway.records[-1].resumes == 2


async def test_sampled_json_is_never_nested_and_holding_saves_it(lab):
    tenants = {"flows": {"keys": ["flows"]}, "holds": {"keys": ["holds"], "hold": "unsafe"}}
    sims, gateway = await fleet(lab, config={"tenants": tenants})
    body = judge.request("JSON")
    lost = await broken_once(gateway, sims, body, after=25, headers={"x-api-key": "flows"})
    assert "came out differently" in lost.error
    assert (lost.text.count("{"), lost.finishes) == (1, [])
    held = await broken_once(gateway, sims, body, after=25, headers={"x-api-key": "holds"})
    assert judge.is_whole("JSON", body, held, sims[0].settings)


async def test_several_choices_are_replayed_and_each_skips_what_was_sent(lab):
    sims, gateway = await fleet(lab)
    body = judge.request("text", seed=7, n=2)
    uncut = judge.hear((await gateway.post(CHAT, body)).text)
    heard = await broken_once(gateway, sims, body, after=21)
    assert (sorted(heard.text), heard.roles, heard.finishes) == (
        sorted(uncut.text),
        2,
        uncut.finishes,
    )


async def test_a_tool_call_that_was_not_held_cannot_be_saved(lab):
    sims, gateway = await fleet(lab, config={"tenants": {"t": {"keys": ["k"], "hold": "nothing"}}})
    body = judge.request("tool call")
    heard = await broken_once(gateway, sims, body, after=20, headers={"x-api-key": "k"})
    assert heard.arguments and "tool call" in heard.error


@pytest.mark.parametrize("setting", [{"max_remembered": 20}, {"resume": False}])
async def test_an_unprotected_stream_flows_on_and_its_record_says_so(lab, setting):
    sims, gateway = await fleet(lab, config={"failover": setting})
    body = judge.request("text")
    assert judge.is_whole(
        "text", body, judge.hear((await gateway.post(CHAT, body)).text), sims[0].settings
    )
    heard = await broken_once(gateway, sims, body, after=25)
    assert f"failover.{next(iter(setting))}" in heard.error
    assert gateway.records[-1].unprotected


async def test_an_answer_goes_on_only_on_the_same_version(lab):
    sims = [await lab.sim(answer_tokens=40) for _ in range(3)]
    versions = [{"url": sim.url, "version": v} for sim, v in zip(sims, "121", strict=True)]
    gateway = await lab.gateway(*versions)
    sims[0].set_fault("cut", after_tokens=5)
    await gateway.chat(stream=True)
    assert gateway.verdicts() == [("a", "broken"), ("c", "ok")]


async def test_a_resumed_request_goes_first_and_spends_no_quota(lab):
    engine = await lab.scripted()
    tenants = {"t": {"keys": ["k"], "rate": {"per_second": 0.001, "burst": 3}}}
    gateway = await lab.gateway(
        engine,
        await lab.scripted(models=["other"]),
        tenants=tenants,
        lanes=[{"name": "l", "concurrency": 1}],
    )
    ask = {"model": "sim", "stream": True}
    replies = [gateway.post("/v1/completions", ask | {"prompt": "first"}, {"x-api-key": "k"})]
    broken = await engine.next()
    replies += [
        gateway.post("/v1/completions", ask | {"prompt": "later"}, {"x-api-key": "k"}) for _ in "12"
    ]
    await gateway.queued(2)
    broken.stream(delta(" half"))
    for _ in replies:
        exchange = await engine.next()
        await asyncio.sleep(0.1)  # past the pause before a retry on the same replica
        exchange.stream(delta(" rest", "stop"), DONE)
    assert text_of((await asyncio.gather(*replies))[0]) == " half rest"
    assert engine.seen[-1].json["prompt"] == "later"


async def scripted_resume(lab, first, second, **fields):
    """A vLLM that sends `first` and breaks off, and then sends `second` for the continuation."""
    scripts = itertools.chain([first], itertools.repeat([*second, delta(finish="stop"), DONE]))

    def answer(exchange):
        exchange.reply({}, 404) if exchange.path == "/tokenize" else exchange.stream(*next(scripts))

    engine = await lab.scripted(answer)
    gateway = await lab.gateway(engine, each={"engine": "vllm"})
    return judge.hear((await gateway.chat(stream=True, **fields)).text), engine


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (["def f():\n"], ["\n    ", "pass"], "def f():\n    pass"),
        (["One.\n\n"], [" Two"], "One.\n\nTwo"),
        (["One.\n\n"], ["\n", "\n", "Two"], "One.\n\nTwo"),
        (["One", "\n", "\n"], [" more"], "One more"),
    ],
)
async def test_whitespace_at_the_seam_is_neither_lost_nor_doubled(lab, first, second, expected):
    heard, engine = await scripted_resume(lab, map(delta, first), map(delta, second))
    assert heard.text == expected
    assert engine.seen[-1].json["messages"][-1]["content"] == "".join(first).rstrip()


@pytest.mark.parametrize(
    ("second", "expected"), [(["O", "P it"], "Go ST"), (["O", "RM"], "Go STORM")]
)
async def test_a_stop_string_across_the_seam_is_honoured(lab, second, expected):
    heard, _ = await scripted_resume(lab, [delta("Go ST")], map(delta, second), stop="STOP")
    assert (heard.text, heard.finishes) == (expected, ["stop"])


@pytest.mark.parametrize(
    ("trial", "last", "text"),
    [
        (delta(reasoning="nk"), [delta("\n\n"), delta("So.")], "\n\nSo."),
        (delta("nk"), [delta(reasoning="I think"), delta("Replayed.")], "Replayed."),
    ],
)
async def test_text_right_after_reasoning_is_taken_only_if_a_trial_keeps_reasoning_open(
    lab, trial, last, text
):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, each={"engine": "vllm"})
    reply = gateway.chat(stream=True)
    for script in ([delta(reasoning="I think")], [delta(" that")], [trial]):
        (await engine.next()).stream(*script)
    (await engine.next()).stream(*last, delta(finish="stop"), DONE)
    heard = judge.hear((await reply).text)
    assert (heard.reasoning, heard.text, heard.finishes) == ("I think", text, ["stop"])
    assert engine.seen[2].json["messages"][-1]["content"] == "<think>I th"


async def test_an_answer_that_lacks_only_its_finish_is_not_asked_for_again(lab):
    heard, engine = await scripted_resume(lab, [delta("a"), delta("b")], [], max_tokens=2, **USAGE)
    assert (heard.text, heard.finishes, heard.usage["completion_tokens"]) == ("ab", ["length"], 2)
    assert [exchange.path for exchange in engine.seen].count(CHAT) == 1


async def test_a_refused_continuation_does_not_hide_the_first_failure(lab):
    def answer(exchange):
        if len(engine.seen) == 1:
            exchange.stream(delta("half"), delta(finish="abort"))
        else:
            exchange.reply({"error": {"message": "no prefill here"}}, 400)

    engine = await lab.scripted(answer)
    gateway = await lab.gateway(engine, each={"engine": "vllm"})
    error = events(await gateway.chat(stream=True))[-1]["error"]
    assert error["code"] == "upstream_failed"
    assert "abort" in error["message"] and "no prefill here" in error["message"]
    assert ["continue_final_message" in e.json for e in engine.seen] == [False, True, False]


async def test_a_silent_stream_gets_comments_and_can_still_be_retried(lab, monkeypatch):
    monkeypatch.setattr(request_module, "KEEP_ALIVE_S", 0.05)
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, limits={"upload_timeout": 0.2})
    async with gateway.client.stream("POST", CHAT, json=judge.request("text")) as reply:
        chunks = reply.aiter_raw()
        assert (await anext(chunks)).startswith(b": waiting\n\n")
        (await engine.next()).reply({}, 500)
        (await engine.next()).stream(delta("late", "stop"), DONE)
        assert judge.hear(b"".join([chunk async for chunk in chunks]).decode()).text == "late"


async def test_output_that_is_not_text_passes_the_seam(lab):
    call = delta(function_call={"name": "f", "arguments": "{}"})
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, each={"engine": "vllm"})
    reply = gateway.chat(stream=True, min_tokens=float("inf"))
    (await engine.next()).stream(delta("Calling"))
    (await engine.next()).stream(call, delta(finish="function_call"), DONE)
    assert events(await reply)[1]["choices"][0]["delta"]["function_call"]["name"] == "f"


async def test_a_finished_answer_is_not_continued_after_a_late_error(lab):
    heard, engine = await scripted_resume(
        lab, [delta("Done.", "stop"), b'data: {"error":"x"}\n\n'], []
    )
    assert (heard.text, heard.finishes, heard.error, len(engine.seen)) == ("Done.", ["stop"], "", 1)


async def test_a_replay_that_leaves_a_choice_out_is_not_complete(lab):
    heard, _ = await scripted_resume(lab, [delta("a"), delta("b", index=1)], [delta("a")], n=2)
    assert "broke off" in heard.error


async def test_a_continuation_that_gets_500_is_replayed(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, each={"engine": "vllm"})
    reply = gateway.chat(stream=True)
    (await engine.next()).stream(delta("half"))
    (await engine.next()).reply({}, 500)
    (await engine.next()).stream(delta("half"), delta(" more", "stop"), DONE)
    assert text_of(await reply) == "half more"


async def test_an_answer_returns_to_its_first_replica_when_the_second_dies(lab):
    sims, gateway = await fleet(lab, token_gap_s=0.005, answer_tokens=200, reasoning_tokens=0)
    sims[0].set_fault("cut", after_tokens=5, count=1)
    body = judge.request("text")
    reply = gateway.post(CHAT, body)
    await until(lambda: sims[1].stats().generated_tokens > 5)
    await sims[1].kill()
    assert judge.is_whole("text", body, judge.hear((await reply).text), sims[0].settings)
    assert [replica for replica, _ in gateway.verdicts()] == ["a", "b", "a"]


async def test_a_new_version_that_comes_up_does_not_finish_an_old_answer(lab):
    old = await lab.sim(token_gap_s=0.005, answer_tokens=500)
    new = await lab.sim()
    await new.kill()
    versions = {"url": old.url, "version": "1"}, {"url": new.url, "version": "2"}
    gateway = await lab.gateway(*versions, failover={"stall_timeout": 3})
    reply = gateway.chat(stream=True)
    await until(lambda: old.stats().generated_tokens > 5)
    await old.kill()
    await new.start()
    assert "broke off" in judge.hear((await reply).text).error
    assert new.stats().requests == 0


async def test_half_an_answer_outwaits_an_engine_that_has_no_room(lab):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, each={"engine": "vllm"}, failover={"stall_timeout": 60})
    reply = gateway.chat(stream=True)
    (await engine.next()).stream(delta("half"))
    for _ in range(3):
        (await engine.next()).reply({}, 429)
    (await engine.next()).stream(delta(" more", "stop"), DONE)
    assert text_of(await reply) == "half more"


async def test_half_an_answer_outwaits_a_restart_that_a_new_request_does_not(lab, monkeypatch):
    monkeypatch.setattr(scheduler_module, "STRANDED_S", 0)
    sim = await lab.sim(token_gap_s=0.005, answer_tokens=200, reasoning_tokens=0)
    gateway = await lab.gateway(sim, failover={"stall_timeout": 60}, limits={"upload_timeout": 0.2})
    body = judge.request("text")
    reply = gateway.post(CHAT, body)
    await until(lambda: sim.stats().generated_tokens > 5)
    await sim.kill()
    await gateway.queued(1)
    assert (await gateway.chat()).status_code in (502, 503)
    await asyncio.sleep(0.3)  # several sweeps
    await sim.start()
    assert judge.is_whole("text", body, judge.hear((await reply).text), sim.settings)
