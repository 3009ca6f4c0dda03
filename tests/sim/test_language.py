import json
import math
import random
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from backstay.sim.instances import make_instance
from backstay.sim.language import Kind, Style, Writer
from backstay.sim.refusal import Refusal
from backstay.sim.template import ANSWER_START


def write(prompt, *, seed=None, drift=0, **style):
    writer = Writer(prompt, Style(**{"answer_tokens": 40} | style), seed)
    tokens = []
    while (token := writer.next(drift=drift)).kind is not Kind.END:
        tokens.append(token)
    return tokens


def text(tokens):
    return "".join(token.text for token in tokens)


@pytest.mark.parametrize("ending", [ANSWER_START, " Once upon a time"])
@pytest.mark.parametrize("reasoning_tokens", [0, 10])
def test_a_greedy_answer_goes_on_exactly_from_any_cut(ending, reasoning_tokens):
    for n in range(10):
        prompt = f"question {n}{ending}"
        whole = write(prompt, reasoning_tokens=reasoning_tokens)
        for cut in range(len(whole) + 1):
            rest = write(prompt + text(whole[:cut]), reasoning_tokens=reasoning_tokens)
            assert rest == whole[cut:]


def test_one_lost_character_changes_all_that_follows():
    whole = write(ANSWER_START)
    rest = write(ANSWER_START + text(whole[:10])[1:])
    assert sum(a.text == b.text for a, b in zip(rest, whole[10:], strict=False)) < 5


def test_answers_are_within_a_quarter_of_their_typical_length():
    lengths = [len(write(f"{n}{ANSWER_START}")) for n in range(200)]
    assert (min(lengths), max(lengths)) == (30, 50)


def test_sampling_repeats_only_under_a_seed():
    assert len({text(write(ANSWER_START, temperature=1, seed=7)) for _ in range(5)}) == 1
    assert len({text(write(ANSWER_START, temperature=1)) for _ in range(5)}) > 1


def test_a_long_answer_holds_the_text_that_makes_seams_hard():
    answer = text(write(ANSWER_START, answer_tokens=3000))
    assert all(hard in answer for hard in ("🌊", "海", " def", "\n\n", "\\"))


def test_top_logprobs_fall_in_order_and_nearly_sum_to_one():
    for token in write(ANSWER_START, top_logprobs=20):
        logprobs = [logprob for _, logprob in token.top]
        assert token.top[0] == (token.text, token.logprob)
        assert logprobs == sorted(logprobs, reverse=True)
        assert sum(map(math.exp, logprobs)) == pytest.approx(1)


def test_drift_moves_logprobs_a_little_and_changes_text_only_at_near_ties():
    random.seed(3)
    changed = 0
    for n in range(100):
        calm = write(f"{n}{ANSWER_START}", top_logprobs=2)
        for idle, busy in zip(calm, write(f"{n}{ANSWER_START}", drift=0.1), strict=True):
            assert 0 < abs(idle.logprob - busy.logprob) < 0.12
            if idle.text != busy.text:
                assert idle.top[0][1] - idle.top[1][1] < 0.2
                changed += 1
                break
    assert 20 < changed < 80


class Leg(BaseModel):
    port: Literal["north", "south"]
    miles: float = Field(gt=0, lt=1)
    crew: list[int] = Field(min_length=4, max_length=5)
    depth: int = Field(gt=-3, le=-1)
    note: str = Field(min_length=40, max_length=41)
    then: "Leg | None"


def test_made_up_json_fits_its_schema():
    for seed in range(50):
        value = make_instance(Leg.model_json_schema(), random.Random(seed))
        assert Leg.model_validate_json(json.dumps(value), strict=True)


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#"}, {"type": "array", "minItems": 10**9}, {"enum": []}, {"type": "boat"}],
)
def test_a_schema_that_cannot_be_followed_is_refused(schema):
    with pytest.raises(Refusal, match="schema"):
        make_instance(schema, random.Random(0))
