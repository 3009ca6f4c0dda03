"""The cost benchmark counts only whole, correct replies."""

import asyncio
import json
from contextlib import closing

import pytest

from benchmarks.cost import vllm_shapes as shapes
from benchmarks.cost import workload
from benchmarks.cost.caller import Caller
from benchmarks.cost.verify import BadReply, PlainCheck, StreamCheck

TICKET, PROMPT_TOKENS = 7, 200
EVENTS = shapes.Events(TICKET)
ROLE, USAGE, DONE = EVENTS.role(), EVENTS.usage(PROMPT_TOKENS, 3), "[DONE]"
FIRST, SECOND, THIRD = (EVENTS.token(workload.token(TICKET, index)) for index in range(3))
LAST = EVENTS.token(workload.token(TICKET, 2), last=True)
WHOLE = [ROLE, FIRST, SECOND, LAST, USAGE, DONE]
ERROR = '{"error": {"message": "the replica went away"}}'
COMPLETION = shapes.completion(TICKET, PROMPT_TOKENS)


def check_stream(events):
    tokens_read = {}
    check = StreamCheck(TICKET, PROMPT_TOKENS, tokens_read)
    for byte in "".join(f": ping\n\ndata: {event}\n\n" for event in events).encode():
        check.feed(bytes([byte]))
    check.finish()
    return tokens_read


async def call(reply, check):
    async def answer(reader, writer):
        await reader.readline()
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        with closing(Caller(server.sockets[0].getsockname()[1])) as caller:
            await caller.call(b"request\n", check)


def test_a_whole_stream_passes_however_it_is_split():
    assert check_stream(WHOLE) == {TICKET: 3}


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([ROLE, FIRST, SECOND], "finish reason"),
        ([ROLE, FIRST, SECOND, THIRD, USAGE, DONE], "finish reason"),
        ([ROLE, FIRST, SECOND, LAST.replace('"stop"', '"abort"'), USAGE, DONE], "finish reason"),
        ([ROLE, FIRST, LAST, USAGE, DONE], "a token"),
        ([ROLE, FIRST, FIRST, SECOND, LAST, USAGE, DONE], "a token"),
        ([ROLE, FIRST, SECOND, EVENTS.token("", last=True), USAGE, DONE], "usage"),
        ([ROLE, FIRST, ERROR, DONE], "an error"),
        (WHOLE[:-1], "did not end"),
        ([*WHOLE, FIRST], "stray"),
    ],
)
def test_a_cut_or_altered_stream_is_rejected(events, reason):
    with pytest.raises(BadReply, match=reason):
        check_stream(events)


async def test_a_stream_that_lacks_its_last_http_chunk_is_rejected():
    reply = shapes.STREAM_HEAD + b"".join(map(shapes.chunk, WHOLE))
    await call(reply + shapes.STREAM_END, StreamCheck(TICKET, PROMPT_TOKENS, {}))
    with pytest.raises(BadReply, match="closed before"):
        await call(reply, StreamCheck(TICKET, PROMPT_TOKENS, {}))


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (shapes.reply(COMPLETION, "429 Too Many Requests"), "status 429"),
        (shapes.reply(ERROR), "an error"),
        (shapes.reply(COMPLETION)[:-1], "closed before"),
        (shapes.reply(COMPLETION[:-1]), "not a chat reply"),
        (shapes.reply(shapes.completion(TICKET + 1, PROMPT_TOKENS)), "the answer"),
        (shapes.reply(shapes.completion(TICKET, PROMPT_TOKENS - 1)), "usage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_refused_cut_or_misdelivered_reply_is_rejected(reply, reason):
    with pytest.raises(BadReply, match=reason):
        await call(reply, PlainCheck(TICKET, PROMPT_TOKENS))


@pytest.mark.parametrize("size_bytes", [1024, 32 * 1024])
def test_a_request_has_the_size_that_its_column_claims(size_bytes):
    request = workload.Chat(80, "key", size_bytes, stream=False).request(TICKET)
    head, _, body = request.partition(b"\r\n\r\n")
    assert head.endswith(b"Content-Length: %d" % len(body))
    assert len(body) == pytest.approx(size_bytes, rel=0.02)
    assert workload.ticket_of(json.loads(body)["messages"][-1]["content"]) == TICKET
