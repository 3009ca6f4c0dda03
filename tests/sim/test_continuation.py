import json

import pytest

from backstay.sim.settings import ENGINES
from tests.sim.calls import CONTINUE, SCHEMA, after, choices_of, pieces_of, running


@pytest.mark.parametrize("engine", ENGINES)
async def test_another_replica_finishes_a_cut_answer_exactly(engine):
    async with running(engine=engine) as first, running(engine=engine) as second:
        pieces = pieces_of(await first.events())
        for cut in range(1, len(pieces), 5):
            prefix = "".join(pieces[:cut]).rstrip()
            rest = pieces_of(await second.events(messages=after(prefix), **CONTINUE))
            assert prefix + "".join(rest) == "".join(pieces)


@pytest.mark.parametrize("engine", ENGINES)
async def test_trailing_whitespace_is_trimmed_and_so_said_twice(engine):
    async with running(engine=engine, answer_tokens=300) as sim:
        pieces = pieces_of(await sim.events())
        cut = pieces.index("\n") + 1
        rest = pieces_of(await sim.events(messages=after("".join(pieces[:cut])), **CONTINUE))
    assert rest == pieces[cut - 1 :]


@pytest.mark.parametrize("engine", ENGINES)
async def test_without_the_flags_only_llamacpp_continues(engine):
    async with running(engine=engine) as sim:
        pieces = pieces_of(await sim.events())
        rest = pieces_of(await sim.events(messages=after(pieces[0])))
    assert (rest == pieces[1:]) is (engine == "llamacpp")


@pytest.mark.parametrize("engine", ENGINES)
async def test_only_llamacpp_repeats_the_prefix_in_a_plain_reply(engine):
    async with running(engine=engine) as sim:
        text = await sim.text(messages=after("Well met"), **CONTINUE)
    assert text.startswith("Well met") is (engine == "llamacpp")


async def test_vllm_wants_both_flags():
    async with running() as sim:
        reply = await sim.post(messages=after("Well"), continue_final_message=True)
    assert reply.status_code == 400


async def test_a_schema_starts_again_from_its_root():
    wanted = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    async with running() as sim:
        rest = await sim.text(messages=after('{"city":'), response_format=wanted, **CONTINUE)
    assert json.loads(rest).keys() == {"city", "days"}


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
async def test_token_ids_continue_a_chat_even_after_a_newline():
    async with running(answer_tokens=300) as sim:
        events = await sim.events(return_token_ids=True)
        pieces = pieces_of(events)
        cut = pieces.index("\n") + 1
        ids = [id_ for choice in choices_of(events) for id_ in choice.get("token_ids", ())]
        rest = await sim.openai.completions.create(
            model="sim",
            prompt=events[0]["prompt_token_ids"] + ids[:cut],
            temperature=0,
            max_tokens=1000,
        )
    assert rest.choices[0].text == "".join(pieces[cut:])


async def test_sglang_refuses_token_ids_on_a_chat_stream():
    async with running(engine="sglang") as sim:
        assert (await sim.post(stream=True, return_token_ids=True)).status_code == 400


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_an_answer_goes_on_exactly_only_where_its_reasoning_is_kept(engine):
    async with running(engine=engine, reasoning_tokens=12) as sim:
        events = await sim.events()
        thought = "".join(pieces_of(events, "reasoning") + pieces_of(events, "reasoning_content"))
        first, *rest = pieces_of(events)
        resumed = await sim.text(messages=after(first, reasoning_content=thought), **CONTINUE)
    assert (resumed == "".join(rest)) is (engine == "vllm")
