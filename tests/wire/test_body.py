import json
import math
import random

import pytest

from backstay.wire.apis import CHAT, COMPLETIONS, EMBEDDINGS
from backstay.wire.body import read_body
from backstay.wire.refusal import Refusal

VALUES = (None, True, 0, 1, -1, 7, 2.0, 2.5, "", "a", [], ["a"], {}, {"a": True}, 10**30)
NAMES = ("model", "stream", "user", "max_tokens", "max_completion_tokens", "n", "stop", "priority")


def facts(data, scan_above_bytes):
    try:
        body = read_body(CHAT, data, scan_above_bytes)
    except Refusal as refusal:
        return refusal.message
    return body.model, body.stream, body.user, body.max_tokens, body.choices, list(body.fields)


def test_the_quick_reading_of_a_chat_agrees_with_the_full_one():
    rng, quick = random.Random(0), 0
    for _ in range(5000):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        body |= {name: rng.choice(VALUES) for name in rng.sample(NAMES, rng.randrange(3))}
        data = json.dumps(body).encode()
        read = facts(data, math.inf)
        assert read == facts(data, 0)
        quick += not isinstance(read, str) and read_body(CHAT, data, math.inf).source is data
    assert 1000 < quick < 4000


@pytest.mark.parametrize(
    ("api", "body", "prompts"),
    [
        (COMPLETIONS, {"prompt": [1] * 500}, 1),
        (COMPLETIONS, {"prompt": [[1] * 250] * 2}, 2),
        (EMBEDDINGS, {"input": [[1] * 100] * 5}, 5),
    ],
)
def test_token_ids_count_one_each_and_a_batch_is_seen(api, body, prompts):
    read = read_body(api, json.dumps(body).encode(), 0)
    assert (read.estimate.floor, read.prompts) == (500, prompts)


def test_reasoning_that_a_template_may_drop_cannot_prove_a_prompt_too_long():
    body = {"messages": [{"role": "assistant", "content": "a", "reasoning_content": "b " * 9000}]}
    estimate = read_body(CHAT, json.dumps(body).encode(), 0).estimate
    assert estimate.floor < 10 < 9000 < estimate.likely


def test_a_byte_order_mark_is_read_past():
    assert read_body(CHAT, b'\xef\xbb\xbf { "model" : "m", "messages":[{}] }', 0).model == "m"
