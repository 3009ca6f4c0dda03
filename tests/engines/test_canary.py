import json

import pytest

from backstay.engines import canary
from backstay.engines.dialect import NotReady, Reply
from backstay.records.canary import Step
from tests.engines.fetching import Canned, listing


def llamacpp(*cards, **props):
    return Canned({"/v1/models": listing(*cards, owner="llamacpp"), "/props": props})


async def test_a_router_is_asked_only_about_a_loaded_model_and_told_not_to_load():
    cards = [{"id": name, "status": {"value": name}} for name in ("unloaded", "sleeping", "loaded")]
    served = [card["id"] for card in cards]
    subject = await canary.identify("llamacpp", llamacpp(*cards, role="router"), served)
    path, body = canary.request(subject.identity)
    assert (json.loads(body)["model"], path.partition("?")[2]) == ("loaded", "autoload=false")
    with pytest.raises(canary.Unfit, match="loaded"):
        await canary.identify("llamacpp", llamacpp(*cards[:2], role="router"), served)


@pytest.mark.parametrize(
    ("engine", "routes"),
    [
        ("llamacpp", {"/props": {"is_sleeping": True}}),
        ("sglang", {"/model_info": {"is_generation": False}}),
        ("ollama", {}),
        ("openai", {}),
    ],
)
async def test_what_sleeps_embeds_or_may_load_on_demand_is_left_alone(engine, routes):
    fetch = Canned({"/v1/models": listing({"id": "m"}, owner=engine), **routes})
    with pytest.raises(canary.Unfit):
        await canary.identify(engine, fetch, ["m"])
    assert fetch.sent == []


async def test_an_adapter_and_a_model_that_is_not_served_are_passed_over():
    cards = [{"id": "lora", "parent": "m"}, {"id": "hidden"}, {"id": "m"}]
    fetch = Canned({"/v1/models": listing(*cards, owner="vllm")})
    assert (await canary.identify("vllm", fetch, ["lora", "m"])).identity.model == "m"


async def test_precision_build_and_template_are_identity_and_a_restart_is_not():
    async def subject(size=1, **props):
        fetch = llamacpp({"id": "m", "meta": {"size": size}}, **props)
        return await canary.identify("llamacpp", fetch, ["m"])

    first, restarted = await subject(media_marker="x"), await subject(media_marker="y")
    assert first.identity == restarted.identity and first.run != restarted.run
    others = [await subject(2), await subject(build_info="b2"), await subject(chat_template="t")]
    assert len({each.identity for each in (first, *others)}) == 4


async def test_a_passing_error_is_not_a_new_identity():
    routes = {"/v1/models": listing({"id": "m"}, owner="vllm"), "/version": Reply(502, b"")}
    with pytest.raises(NotReady):
        await canary.identify("vllm", Canned(routes), ["m"])


def answer(logprobs, finish="length"):
    return json.dumps({"choices": [{"finish_reason": finish, "logprobs": logprobs}]}).encode()


def test_both_shapes_of_logprobs_are_read_and_nan_is_null():
    rival = {"token": "b", "logprob": -2}
    content = [{"token": "a", "logprob": float("nan"), "top_logprobs": [rival]}]
    columns = {"tokens": ["a"], "token_logprobs": [None], "top_logprobs": [{"b": -2}]}
    for logprobs in ({"content": content}, columns):
        assert canary.read(answer(logprobs)) == (Step("a", None, {"b": -2}),)
    assert canary.read(answer(columns, finish="abort")) == ()


@pytest.mark.parametrize("body", [b"", b"[]", b'{"choices": [3]}', answer(None), answer("x")])
def test_a_reply_of_another_shape_is_no_answer(body):
    assert canary.read(body) == ()
