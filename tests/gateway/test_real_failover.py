"""Real llama.cpp servers, one of them killed in mid-answer."""

from contextlib import ExitStack

import httpx
import pytest

from tests.support import judge
from tests.support.llamacpp import llama_server
from tests.support.serve import serve

pytestmark = pytest.mark.real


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
