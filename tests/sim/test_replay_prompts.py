import pytest

from backstay.sim.replay_prompts import WORDS, Prompts
from backstay.sim.traces import TraceRequest


def words(prompts, tokens, *blocks):
    return prompts.text(TraceRequest(0, tokens, 1, blocks)).split()


def test_there_is_one_word_for_each_byte():
    assert len(set(WORDS)) == len(WORDS) == 256


@pytest.mark.parametrize("tokens", [1, 511, 512, 513, 5000])
@pytest.mark.parametrize("blocks", [(), (1,), (1, 2, 3)])
def test_a_prompt_has_one_word_for_each_token(tokens, blocks):
    assert len(words(Prompts(0), tokens, *blocks)) == tokens


def test_equal_ids_give_equal_blocks_and_nothing_else_is_shared():
    prompts = Prompts(0)
    first, second = words(prompts, 1500, 1, 2, 3), words(prompts, 1100, 1, 2, 4)
    assert first[:1024] == second[:1024]
    assert first[1024:1028] != second[1024:1028]
    assert len({tuple(words(prompts, 100)[:4]) for _ in range(500)}) == 500


def test_the_seed_decides_the_text():
    assert words(Prompts(1), 600, 7) == words(Prompts(1), 600, 7) != words(Prompts(2), 600, 7)
