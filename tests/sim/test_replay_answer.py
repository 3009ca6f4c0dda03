import json

import httpx
import pytest

from backstay.sim.replay_answer import Broken, read_answer, read_refusal
from backstay.sim.replay_tally import Tally

DONE = b"data: [DONE]\n\n"


def event(content=None, finish=None):
    choice = {"delta": {"content": content}, "finish_reason": finish}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\r\n\r\n".encode()


async def read(*chunks):
    async def body():
        for chunk in chunks:
            yield chunk

    tally = Tally()
    await read_answer(httpx.Response(200, content=body()), 0, tally)
    return tally.report()


async def test_only_events_with_text_are_timed_however_the_bytes_are_split():
    usage = b'data:{"choices":[],"usage":{"prompt_tokens":8,"completion_tokens":3,"x":NaN}}\n\n'
    stream = event() + b": ping\n\n" + event("a") + event("\u2028") + event("北", "stop") + usage
    report = await read(*(bytes([byte]) for byte in stream))
    assert (report.first_token_s.count, report.token_gap_s.count) == (1, 2)
    assert (report.input_tokens, report.output_tokens, report.cached_tokens) == (8, 3, None)


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (b"", "no_finish"),
        (DONE, "no_finish"),
        (event(finish="abort") + DONE, "finish_abort"),
        (event(finish=["\x1b"]), "finish_unknown"),
        (b'data: {"error": {"code": "timeout"}}\n\n', "timeout"),
        (event(finish="stop") + b'data: {"error": {"code": 500}}\n\n' + DONE, "error_event"),
        (b'error: {"code": 500}\n\n', "error_event"),
        (b"data: {garbled\n\n" + event(finish="stop"), "unreadable"),
        (b'data: {"choices": "x", "usage": 1}\n\n', "no_finish"),
        pytest.param(b"x" * (2**20 + 1), "unreadable", id="endless line"),
    ],
)
async def test_only_a_normal_finish_is_complete(tail, cause):
    with pytest.raises(Broken, match=f"^{cause}$"):
        await read(event("a"), tail)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ('{"error": {"code": "queue_full"}}', "429 queue_full"),
        ('{"error": {"code": 429}}', "429"),
        ('{"error": {"code": "\\u001b[2J"}}', "429"),
        ("<html>", "429"),
    ],
)
async def test_a_refusal_is_named_by_its_status_and_any_safe_code(body, code):
    assert await read_refusal(httpx.Response(429, text=body)) == code
