import random

import pytest

from backstay.sim.refusal import Refusal
from backstay.sim.tokenizer import MAX_CHARACTERS, VOCABULARY_SIZE, split, token_ids, token_text
from backstay.sim.vocabulary import IN_LINE, LINE_STARTS, SPOKEN


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("word " * 120_000, 120_001),
        ("x" * 4000, 1000),
        ("1234567890", 10),
        ("海风船帆港", 5),
        ("?!,.;", 5),
        ("The mast is tall", 4),
        ("<|im_start|>user\n", 3),
    ],
    ids=range(7),
)
def test_text_costs_about_what_a_real_tokenizer_charges(text, tokens):
    assert len(split(text)) == tokens


def test_any_text_comes_back_whole_from_ids_that_fit_31_bits():
    rng = random.Random(1)
    parts = [*"abzAZ  \n\t<>|9海🌊\x00\ud800é", "<think>", "zzzzzz", "ZZZZ", " Zzzzzz"]
    for _ in range(2000):
        text = "".join(rng.choices(parts, k=rng.randint(0, 20)))
        ids = token_ids(split(text))
        assert "".join(map(token_text, ids)) == text
        assert all(0 <= id_ < VOCABULARY_SIZE < 2**31 for id_ in ids)


def test_what_the_model_says_splits_back_into_the_tokens_it_wrote():
    for first in SPOKEN:
        for second in LINE_STARTS if first.endswith("\n") else IN_LINE:
            assert split(first + second) == [first, second]


def test_an_unknown_id_and_an_endless_text_are_refused():
    with pytest.raises(Refusal, match="out of vocabulary"):
        token_text(VOCABULARY_SIZE)
    with pytest.raises(Refusal, match="characters"):
        split("x" * (MAX_CHARACTERS + 1))
