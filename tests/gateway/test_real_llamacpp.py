from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.llamacpp import llama_server
from tests.support.serve import serve, wait_until

pytestmark = pytest.mark.real

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def served():
    with llama_server() as first, llama_server("--api-key", "k") as second:
        replicas = [
            {"url": first.url, "name": "a"},
            {"url": second.url, "name": "b", "api_key": "k"},
        ]
        with serve({"replicas": replicas, "models": {"smol": {"aliases": ["gpt-4o"]}}}) as served:
            yield served


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=served.url + "/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_openai_client_streams_real_answers_from_two_servers(client):
    def ask(_):
        raw = client.chat.completions.with_raw_response.create(
            model="gpt-4o", messages=QUESTION, temperature=0, max_tokens=12, stream=True
        )
        choices = [chunk.choices[0] for chunk in raw.parse() if chunk.choices]
        assert len(choices) > 3 and choices[-1].finish_reason in ("stop", "length")
        assert "Paris" in "".join(choice.delta.content or "" for choice in choices)
        return raw.headers["x-backstay-replica"]

    with ThreadPoolExecutor(4) as callers:
        assert set(callers.map(ask, range(4))) == {"a", "b"}


def test_a_count_equals_what_the_engine_then_reports(client):
    counted = client.post("/tokens/count", body={"messages": QUESTION}, cast_to=object)
    answer = client.chat.completions.create(model="smol", messages=QUESTION, max_tokens=1)
    assert (counted["input_tokens"], counted["exact"]) == (answer.usage.prompt_tokens, True)


def test_a_prompt_past_the_context_gets_413(client):
    with pytest.raises(openai.APIStatusError, match="maximum context length is 2048") as caught:
        client.completions.create(model="smol", prompt="word " * 2100)
    assert caught.value.status_code == 413


def test_responses_and_messages_finish_normally(served, client):
    stream = client.responses.create(model="smol", input="Hi", max_output_tokens=3, stream=True)
    assert [event.type for event in stream][-1] in ("response.completed", "response.incomplete")
    body = {"model": "smol", "messages": QUESTION, "max_tokens": 3}
    assert client.post("/messages", body=body, cast_to=object)["stop_reason"] == "max_tokens"


def test_a_caller_who_leaves_stops_the_real_engine(served, client):
    def running():
        return [replica["load"]["running"] for replica in served.status()["gateway"]["replicas"]]

    wait_until(lambda: running() == [0, 0])
    endless = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}  # minutes of work
    with client.completions.create(model="smol", prompt="Once", stream=True, **endless) as stream:
        next(stream)
        wait_until(lambda: 1 in running())
    wait_until(lambda: running() == [0, 0])


def test_pictures_for_a_text_model_open_no_breaker(served, client):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for _ in range(12):
        with pytest.raises(openai.APIStatusError, match="not supported"):
            messages = [{"role": "user", "content": [picture]}]
            client.chat.completions.create(model="smol", messages=messages)
    assert {replica["breaker"] for replica in served.status()["gateway"]["replicas"]} == {"closed"}
