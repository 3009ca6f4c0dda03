import anthropic
import pytest

from tests.support import judge
from tests.support.gateway import code, text_of, until

SORRY = "Sorry,\n«back» soon."
KEY = {"authorization": "Bearer " + "k" * 32}


async def degraded(lab, fallback, *, small=(), **config):
    """The model `sim` on replica a, and `small` on b."""
    sims = await lab.sim(), await lab.sim(model="small", **dict(small))
    models = {"sim": {"fallback": fallback, "aliases": ["big"]}}
    return *sims, await lab.gateway(*sims, models=models, **config)


async def kill(sim, gateway, index=0):
    await sim.kill()
    await until(lambda: gateway.status().replicas[index].state == "down")


def ending(gateway):
    record = gateway.records[-1]
    return record.model, record.outcome, record.reason, record.fallback


async def test_a_healthy_model_and_a_callers_mistake_do_not_fall_back(lab):
    big, _, gateway = await degraded(lab, {"model": "small", "message": SORRY})
    assert "x-backstay-fallback" not in (await gateway.chat()).headers
    assert ending(gateway) == ("sim", "good", "", "")
    big.set_fault("error", status=400)
    assert (await gateway.chat()).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["down", "error", "loading"])
async def test_another_model_answers_with_a_label_and_is_no_success(lab, fault, stream):
    big, _, gateway = await degraded(lab, {"model": "small"})
    if fault == "down":
        await kill(big, gateway)
    else:
        big.set_fault(fault)
    reply = await gateway.chat(model="big", stream=stream)
    assert (reply.status_code, reply.headers["x-backstay-fallback"]) == (200, "small")
    assert '"model":"small"' in reply.text
    assert ending(gateway) == ("sim", "bad", "fallback", "small")


async def test_a_model_that_has_never_been_up_falls_back_too(lab):
    big, small = await lab.sim(), await lab.sim(model="small")
    await big.kill()
    models = {"sim": {"fallback": {"model": "small"}}, "other": {"fallback": {"message": SORRY}}}
    gateway = await lab.gateway(big, small, models=models)
    assert (await gateway.chat()).json()["model"] == "small"
    assert ending(gateway) == ("sim", "bad", "fallback", "small")
    assert text_of(await gateway.chat(model="other", stream=True)) == SORRY
    assert code(await gateway.chat(model="nobody")) == (404, "model_not_found")


async def test_when_the_fallback_fails_too_the_first_error_stands(lab):
    big, small, gateway = await degraded(lab, {"model": "small"})
    await kill(big, gateway)
    small.set_fault("error", status=400)
    reply = await gateway.chat()
    assert code(reply) == (503, "unavailable") and "x-backstay-fallback" not in reply.headers
    assert ending(gateway) == ("sim", "bad", "unavailable", "")


async def test_a_prompt_too_long_for_the_other_model_gets_the_message(lab):
    fallback = {"model": "small", "message": SORRY}
    big, _, gateway = await degraded(lab, fallback, small={"context_tokens": 64})
    await kill(big, gateway)
    reply = await gateway.chat("word " * 2000)
    assert reply.headers.get_list("x-backstay-fallback") == ["message"]
    assert ending(gateway) == ("sim", "bad", "fallback", "message")


async def test_a_tenant_falls_back_only_to_a_model_that_it_may_use(lab):
    tenants = {"t": {"keys": ["k" * 32], "models": ["sim"]}}
    big, small, gateway = await degraded(lab, {"model": "small"}, tenants=tenants)
    await kill(big, gateway)
    assert code(await gateway.chat(headers=KEY)) == (503, "unavailable")
    assert small.stats().requests == 0


async def test_a_tenants_own_limit_is_not_hidden(lab):
    tenants = {"t": {"keys": ["k" * 32], "rate": {"per_second": 0.001}}}
    big, _, gateway = await degraded(lab, {"message": SORRY}, tenants=tenants)
    await kill(big, gateway)
    assert (await gateway.chat(headers=KEY)).status_code == 200
    assert code(await gateway.chat(headers=KEY)) == (429, "rate_limited")


async def test_half_an_answer_is_not_finished_by_something_else(lab):
    big, _, gateway = await degraded(
        lab, {"model": "small", "message": SORRY}, failover={"resume": False}
    )
    big.set_fault("reset", after_tokens=3)
    heard = judge.hear((await gateway.chat(stream=True)).text)
    assert heard.text and "broke off" in heard.error and ending(gateway)[-1] == ""


async def test_vectors_json_and_forced_tools_get_the_error(lab):
    big, _, gateway = await degraded(lab, {"message": SORRY})
    await kill(big, gateway)
    for reply in (
        gateway.post("/v1/embeddings", {"model": "sim", "input": "Hi"}),
        gateway.chat(**judge.KINDS["JSON"]),
        gateway.chat(**judge.KINDS["tool call"], tool_choice="required"),
        gateway.chat(guided_choice=["yes", "no"]),
        gateway.chat(functions=[{"name": "f"}], function_call={"name": "f"}),
    ):
        assert code(await reply) == (503, "unavailable")


async def test_real_clients_read_the_message_in_every_api(lab):
    big, _, gateway = await degraded(lab, {"message": SORRY})
    await kill(big, gateway)
    ask = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}]}
    async with gateway.openai() as client:
        said = [(await client.chat.completions.create(**ask)).choices[0].message.content]
        async with client.chat.completions.stream(**ask) as stream:
            said.append((await stream.get_final_completion()).choices[0].message.content)
        said.append((await client.completions.create(model="sim", prompt="Hi")).choices[0].text)
        said.append((await client.responses.create(model="sim", input="Hi")).output_text)
        async with client.responses.stream(model="sim", input="Hi") as stream:
            said.append((await stream.get_final_response()).output_text)
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none") as client:
        said.append((await client.messages.create(**ask, max_tokens=9)).content[0].text)
        async with client.messages.stream(**ask, max_tokens=9) as stream:
            said.append(await stream.get_final_text())
    assert said == [SORRY] * 7
    assert {(r.outcome, r.output_tokens) for r in gateway.records} == {("bad", 0)}
