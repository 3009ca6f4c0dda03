"""Real llama.cpp servers, killed or broken off in mid-answer."""

import json
from contextlib import ExitStack

import httpx
import pytest

from tests.support import blocks, judge
from tests.support.breaks import NO_BREAKER
from tests.support.cutter import cutting
from tests.support.gateway import CHAT
from tests.support.llamacpp import llama_server
from tests.support.serve import serve

pytestmark = pytest.mark.real


COMPLETIONS = "/v1/completions"
TOKENS = 8
# A model goes on with a pattern, so the seams fall in it. An emoji is two tokens, or three.
PATTERNS = {
    "emoji": "🙂🚀" * 4,
    "Chinese": "谢谢你们" * 3,
    "code": "if x:\n    f()\n" * 4,
    "newlines": "a\n\nb\n" * 6,
}


@pytest.fixture(scope="module")
def server():
    with llama_server() as started:
        yield started


async def seams(lab, server, path, body, points):
    """For each break: what the caller had at the seam and at the end, and the next attempt."""
    hear = judge.hear if path in (CHAT, COMPLETIONS) else lambda text: blocks.hear(path, text)
    async with cutting(server.url) as cutter:
        gateway = await lab.gateway(cutter, breaker=NO_BREAKER, poll_interval=1)
        found = []
        for cutter.cut_after in points:
            cutter.passed = []
            stream = (await gateway.post(path, body | {"temperature": 0})).text
            heard, (first, second) = hear(stream), cutter.passed
            assert (heard.error, len(heard.ids), len(heard.finishes)) == ("", 1, 1)
            # llama.cpp gives no role at all if its first token is part of a character.
            assert heard.roles == hear(first.stream).roles
            assert "\ufffd" not in heard.text
            before = hear(stream.split(": resumed")[0]).text
            assert before and before.rstrip() == hear(first.stream).text.rstrip()
            found.append((before, heard, second))
        return found


@pytest.mark.parametrize("name", PATTERNS)
async def test_a_completion_goes_on_from_exactly_what_was_sent(lab, server, name):
    """llama.cpp sends nothing for part of a character, so a break there is inside an event."""
    pattern = PATTERNS[name]
    body = {"prompt": pattern[:-1], "stream": True, "max_tokens": TOKENS + 2}
    for before, heard, second in await seams(lab, server, COMPLETIONS, body, (1, 2)):
        assert second.request["prompt"] == body["prompt"] + before
        assert heard.text == before + judge.hear(second.stream).text != before
        assert set(heard.text[: len(before) + 1]) <= set(pattern)


@pytest.mark.parametrize(
    ("text", "mark", "points"),
    [
        ("🙂🚀🙂🚀🙂", "🙂", (1, 2)),
        ("你好世界今天", "你", (1, 2, 3)),
        ("def f():\n    pass\n\nf()", "\n", (3, 4, 5, 6, 7)),
    ],
    ids=["emoji", "Chinese", "code"],
)
async def test_a_chat_is_what_was_sent_and_then_what_the_engine_made_of_it(
    lab, server, text, mark, points
):
    """Held against the continuation itself, since the uncut answer may differ at a near-tie."""
    echoes = [{"role": role, "content": text} for role in ("user", "assistant") * 2]
    body = {"messages": [*echoes, echoes[0]], "stream": True, "max_tokens": 11}
    for before, heard, second in await seams(lab, server, CHAT, body, points):
        prefix = second.request["messages"][-1]["content"]
        assert prefix == before.rstrip()
        assert heard.text == prefix + judge.hear(second.stream).text != before
        assert mark in heard.text


@pytest.mark.parametrize(("path", "opening"), [(blocks.MESSAGES, 2), (blocks.RESPONSES, 4)])
async def test_the_other_apis_are_continued(lab, server, path, opening):
    body = blocks.request(path, "Describe the sea.", TOKENS)
    for before, heard, second in await seams(lab, server, path, body, (opening + 1, opening + 4)):
        *_, last = second.request.get("messages") or second.request["input"]
        assert last["content"][0]["text"] == before
        lines = [line[6:] for line in second.stream.split("\n") if 'delta"' in line[:50]]
        deltas = [json.loads(line)["delta"] for line in lines]
        more = "".join(d if isinstance(d, str) else d.get("text", "") for d in deltas)
        assert heard.text == before + more != before
        assert not more.startswith(before)
        assert heard.usage["completion_tokens"] == TOKENS


def test_a_server_killed_in_mid_answer_loses_no_stream():
    question = [{"role": "user", "content": "Count from 1 to 30, with commas."}]
    body = {"messages": question, "stream": True, "temperature": 0, "max_tokens": 40}
    body |= {"ignore_eos": True, "stream_options": {"include_usage": True}}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(llama_server()) for name in "ab"}
        served = stack.enter_context(
            serve({"replicas": [{"name": n, "url": s.url} for n, s in servers.items()]})
        )
        url = f"{served.url}/v1/chat/completions"
        uncut = judge.hear(httpx.post(url, json=body, timeout=100, trust_env=False).text)
        with httpx.stream("POST", url, json=body, timeout=100, trust_env=False) as reply:
            lines = []
            for line in reply.iter_lines():
                lines.append(line)
                if len(lines) == 12:
                    servers[reply.headers["x-backstay-replica"]].process.kill()
    stream = "\n".join(lines)
    before, _ = stream.split(": resumed")
    heard = judge.hear(stream)
    assert (heard.error, heard.roles, len(heard.ids), heard.finishes) == ("", 1, 1, ["length"])
    # Later tokens may differ at a near-tie, since prefill and decode round differently.
    seam = len(judge.hear(before).text)
    assert heard.text[: seam + 3] == uncut.text[: seam + 3]
    for key in ("prompt_tokens", "completion_tokens"):
        assert heard.usage[key] == uncut.usage[key]
