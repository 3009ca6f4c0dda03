import math

import pytest

from backstay.policy.canary_signs import ends_in_repetition, looks_broken

LOOP = "I am sorry, I am. " * 8


@pytest.mark.parametrize("text", ["Fine so far" + "!" * 32, LOOP, LOOP + "I am", "的的" * 20])
def test_a_short_piece_many_times_over_is_repetition(text):
    assert ends_in_repetition(text)


@pytest.mark.parametrize("text", ["", "!" * 31, LOOP[18:], LOOP + "But", str(list(range(500)))])
def test_a_few_repeats_or_repeats_that_ended_are_not(text):
    assert not ends_in_repetition(text)


def choice(**fields):
    return {"choices": [fields]}


@pytest.mark.parametrize(
    "answer",
    [
        choice(logprobs={"content": [{"token": "a", "logprob": None}]}),
        choice(logprobs={"token_logprobs": [-1, math.nan]}),
        choice(message={"content": None, "reasoning_content": LOOP}),
        choice(text=LOOP),
        {"content": [{"type": "text", "text": LOOP}]},
        {"output": [{"content": [{"text": LOOP}]}]},
    ],
)
def test_null_logprobs_and_repetition_are_found_in_each_shape(answer):
    assert looks_broken(answer)


@pytest.mark.parametrize(
    "answer",
    [
        choice(text="hello", logprobs=None),
        choice(logprobs={"token_logprobs": [None, -1]}),
        choice(logprobs={"content": [7], "token_logprobs": []}, message=[], text=3),
        {"choices": "many"},
        None,
    ],
)
def test_logprobs_not_asked_for_an_echo_and_odd_shapes_are_no_sign(answer):
    assert not looks_broken(answer)
