"""What a request's record says, and what the caller is not shown to learn it."""

import pytest

from backstay.records.pseudonym import pseudonym
from backstay.sim.settings import ENGINES
from tests.support.gateway import chat_body, events, until
from tests.support.scripted import DONE, delta

PROMPT = "A prompt that fills some blocks of the prefix cache. " * 8
TRACE = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"


def tokens(record):
    return record.input_tokens, record.cached_tokens, record.output_tokens, record.is_counted


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}])
async def test_a_streams_usage_is_learned_and_not_shown(lab, engine, options):
    gateway = await lab.gateway(await lab.sim(engine=engine))
    await gateway.chat(PROMPT)
    usage = (await gateway.chat(PROMPT, temperature=0)).json()["usage"]
    more = {} if options is None else {"stream_options": options}
    *chunks, last = events(await gateway.chat(PROMPT, temperature=0, stream=True, **more))
    assert last == "[DONE]" and all(c["choices"] and not c.get("usage") for c in chunks)
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    expected = usage["prompt_tokens"], cached, usage["completion_tokens"], True
    assert cached and tokens(gateway.records[1]) == tokens(gateway.records[2]) == expected


async def test_a_caller_who_asks_for_usage_gets_it(lab):
    gateway = await lab.gateway(await lab.sim())
    reply = await gateway.chat(stream=True, stream_options={"include_usage": True})
    assert events(reply)[-2]["usage"]["completion_tokens"] == gateway.records[0].output_tokens


async def test_an_engine_that_refuses_the_gateways_option_is_asked_without_it(lab):
    def answer(exchange):
        if "stream_options" in exchange.json:
            exchange.reply({"error": {"message": "Unknown field: stream_options"}}, 400)
        else:
            exchange.stream(delta("Hi"), delta(finish="stop"), DONE)

    engine = await lab.scripted(answer)
    gateway = await lab.gateway(engine)
    for _ in range(2):
        assert (await gateway.chat(stream=True)).status_code == 200
    assert len(engine.seen) == 3 and not gateway.records[1].is_counted


@pytest.mark.parametrize(
    ("path", "reply", "expected"),
    [
        (
            "/v1/chat/completions",
            {
                "choices": [{"finish_reason": "stop"}],
                "usage": {"prompt_tokens": 9, "completion_tokens": 5, "reasoning_tokens": 3},
            },
            (None, 3),
        ),
        (
            "/v1/responses",
            {
                "status": "completed",
                "usage": {"input_tokens": 9, "output_tokens": 5}
                | {"input_tokens_details": {"cached_tokens": 4}}
                | {"output_tokens_details": {"reasoning_tokens": 3}},
            },
            (4, 3),
        ),
        (
            "/v1/messages",
            {
                "stop_reason": "end_turn",
                "usage": {"input_tokens": 5, "cache_read_input_tokens": 4, "output_tokens": 5},
            },
            (4, None),
        ),
    ],
)
async def test_cached_and_reasoning_tokens_are_read_or_unknown(lab, path, reply, expected):
    gateway = await lab.gateway(await lab.scripted(lambda exchange: exchange.reply(reply)))
    await gateway.post(path, chat_body(input="Hi"))
    (record,) = gateway.records
    assert (record.input_tokens, record.output_tokens) == (9, 5)
    assert (record.cached_tokens, record.reasoning_tokens) == expected


async def test_a_record_names_the_user_and_session_only_by_pseudonym(lab):
    gateway = await lab.gateway(await lab.sim(), each={"version": "7"})
    headers = {"x-backstay-session": "chat-1", "x-stainless-retry-count": "2", "traceparent": TRACE}
    await gateway.chat(user="ada@example.com", headers=headers)
    await gateway.chat(headers={"x-stainless-retry-count": "-1", "traceparent": "00-zz"})
    first, second = gateway.records
    assert first.user == pseudonym(b"s" * 32, "default", "ada@example.com")
    assert "ada@" not in repr(first) and "chat-1" not in repr(first) and first.session
    assert (first.version, first.client_retry, first.traceparent) == ("7", 2, TRACE)
    assert (second.user, second.session, second.client_retry, second.traceparent) == ("", "", 0, "")


async def test_each_attempt_of_a_resumed_answer_has_its_time_and_tokens(lab):
    sims = await lab.sim(), await lab.sim()
    gateway = await lab.gateway(*sims)
    sims[0].set_fault("reset", after_tokens=4)
    await gateway.chat(stream=True, max_tokens=12, ignore_eos=True)
    (record,) = gateway.records
    broken, last = record.timed_attempts
    assert 0 <= broken.began_s < broken.began_s + broken.duration_s <= last.began_s
    assert broken.output_tokens == 4 and last.input_tokens > record.input_tokens
    assert record.is_counted and record.output_tokens == 12


async def test_a_refusal_counts_against_the_model_and_version_that_were_down(lab):
    sim = await lab.sim()
    gateway = await lab.gateway(sim, each={"version": "7"})
    await sim.kill()
    await until(lambda: gateway.status().replicas[0].state == "down")
    await gateway.chat()
    await gateway.chat(model="no such model")
    assert [(r.model, r.version, r.outcome) for r in gateway.records] == [
        ("sim", "7", "bad"),
        ("", "", "malformed"),
    ]
