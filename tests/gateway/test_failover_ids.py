"""Failover of streams whose prompt is token ids, or whose caller asked for them."""

import json

import pytest

from backstay.sim.tokenizer import split, token_ids, token_text
from tests.support import judge
from tests.support.breaks import ENGINES, break_once, fleet
from tests.support.gateway import CHAT, events
from tests.support.scripted import DONE, event

COMPLETIONS = "/v1/completions"
PROMPT_IDS = token_ids(split("Once upon"))


def ids_of(reply, name="token_ids"):
    chunks = [chunk for chunk in events(reply) if chunk != "[DONE]"]
    return [n for chunk in chunks for choice in chunk["choices"] for n in choice.get(name) or ()]


def prompts_seen(sims):
    return [json.loads(sim.last_request.body)["prompt"] for sim in sims]


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_prompt_of_ids_is_continued_and_not_replayed(lab, engine):
    sims, gateway = await fleet(lab, engine)
    body = {"prompt": PROMPT_IDS, "stream": True, "temperature": 0, "max_tokens": 12}
    body["stream_options"] = {"include_usage": True}
    uncut = judge.hear((await gateway.post(COMPLETIONS, body)).text)
    for after in range(1, 11):
        reply = await break_once(sims, lambda: gateway.post(COMPLETIONS, body), after=after)
        heard = judge.hear(reply.text)
        assert (heard.text, heard.finishes) == (uncut.text, ["length"])
        assert heard.usage["completion_tokens"] == 12
        assert PROMPT_IDS + token_ids(split(uncut.text))[:after] in prompts_seen(sims)


async def test_a_sampled_stream_that_carries_ids_goes_on_from_those_ids(lab):
    sims, gateway = await fleet(lab)
    body = {"prompt": "Once upon", "stream": True, "max_tokens": 12, "return_token_ids": True}
    for after in range(1, 11):
        reply = await break_once(sims, lambda: gateway.post(COMPLETIONS, body), after=after)
        ids = ids_of(reply)
        assert (len(ids), ids_of(reply, "prompt_token_ids")) == (12, PROMPT_IDS)
        assert "".join(map(token_text, ids)) == judge.hear(reply.text).text
        assert PROMPT_IDS + ids[:after] in prompts_seen(sims)


def piece(text, ids, finish=None, **more):
    choice = {"index": 0, "text": text, "token_ids": ids, "finish_reason": finish, **more}
    return event({"id": "c1", "choices": [choice]})


@pytest.mark.parametrize(
    ("spelt", "prompt", "second"),
    [("a", [7, 1], []), ("ab", "Hi", [piece("a", [1], prompt_token_ids=[7])])],
    ids=["level with the text", "ahead of the text"],
)
async def test_no_id_is_sent_twice_for_half_a_character_or_held_text(lab, spelt, prompt, second):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine, each={"engine": "vllm"})
    reply = gateway.post(COMPLETIONS, {"prompt": "Hi", "stream": True, "return_token_ids": True})
    (await engine.next()).stream(piece("a", [1], prompt_token_ids=[7]), piece("", [2]))
    (await engine.next()).reply({"prompt": spelt})
    (await engine.next()).stream(*second, piece("", [2]), piece("🙂", [3], "stop"), DONE)
    assert (judge.hear((await reply).text).text, ids_of(await reply)) == ("a🙂", [1, 2, 3])
    assert engine.seen[-1].json["prompt"] == prompt


@pytest.mark.parametrize("stop", [None, "never said"])
async def test_a_chat_gives_the_ids_of_the_uncut_answer(lab, stop):
    sims, gateway = await fleet(lab, answer_tokens=16)
    body = judge.request("text", temperature=0, return_token_ids=True, stop=stop)
    uncut = ids_of(await gateway.post(CHAT, body))
    for after in range(1, len(uncut) - 1):
        assert (
            ids_of(await break_once(sims, lambda: gateway.post(CHAT, body), after=after)) == uncut
        )
