import asyncio
import json
import subprocess
from decimal import Decimal

import httpx

from backstay.console.control import Control
from backstay.console.cost import CostFeature
from backstay.storage.state import StateFolder
from tests.ledger.cost.samples import PRICE, config
from tests.support.serve import BACKSTAY, PATIENCE_S, serve, wait_until


def operate(url, tmp_path):
    path, state = tmp_path / "backstay.yaml", tmp_path / "state"
    given = {"replicas": [{"url": url, "gpus": 2}], "canary": {"interval": "100ms"}}
    path.write_text(json.dumps(given))
    with (
        serve(path, state=state) as served,
        httpx.Client(timeout=PATIENCE_S, trust_env=False) as web,
    ):

        def cost(**query):
            return web.get(f"{served.admin_url}/api/cost", params=query)

        model = web.get(f"{served.url}/v1/models").json()["data"][0]["id"]
        usages = []
        for turn in (1, 2, 3):
            messages = [{"role": "user", "content": "Go on with the plan. " * 40 * turn}]
            body = {"model": model, "messages": messages, "max_tokens": 4}
            headers = {"x-backstay-session": "agent-1"}
            reply = web.post(f"{served.url}/v1/chat/completions", json=body, headers=headers)
            usages.append(reply.json()["usage"])
        wait_until(lambda: cost().json()["charges"]["total"]["requests"] == 3)
        assert cost().json()["serving"]["paid"] is None

        costs = {"gpu_hour": 3600, "prices": [PRICE | {"model": model}]}
        path.write_text(json.dumps(given | {"costs": costs}))
        token = {"authorization": f"Bearer {StateFolder(state).admin_token()}"}
        web.post(f"{served.admin_url}/api/reload", headers=token).raise_for_status()
        wait_until(lambda: Decimal(cost().json()["serving"]["parts"].get("canaries", 0)))
        serving = cost().json()["serving"]
        assert sum(map(Decimal, serving["parts"].values())) == Decimal(serving["paid"])
        assert serving["attempts"]["answers"] == 3
        assert serving["attempts"]["canaries"] > 0
        assert cost(format="csv", by="model").text.splitlines()[1].startswith(f"{model},3,")
        for query in ({"month": "soon"}, {"top": 10**30}, {"by": "x"}, {"tenant": "\0"}):
            assert cost(**query).status_code == 400
    command = [*BACKSTAY, "cost", "--state", state, "--session", "agent-1", "--json"]
    return usages, json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


async def test_a_session_is_charged_for_the_tokens_that_its_caller_was_told_of(lab, tmp_path):
    sim = await lab.sim(engine="llamacpp")
    usages, found = await asyncio.to_thread(operate, sim.url, tmp_path)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    fresh = sum(usage["prompt_tokens"] for usage in usages) - cached
    output = sum(usage["completion_tokens"] for usage in usages)
    (session,) = found["charges"]["by_session"]
    assert session["cached_tokens"] == cached > 0
    assert Decimal(session["charge"]) * 10**6 == 5 * fresh + Decimal(cached) / 2 + 25 * output


async def test_a_ledger_that_cannot_be_used_is_a_warning_until_it_can(tmp_path):
    async def no_gateway():
        return None

    state = StateFolder(tmp_path)
    state.ledger.mkdir()
    control = Control(config(gpu_hour=1), state, b"", no_gateway)
    feature = CostFeature(control)
    await feature.sample()
    assert "prices and canaries are not being recorded" in control.warnings["cost"]
    state.ledger.rmdir()
    await feature.sample()
    assert "cost" not in control.warnings
    stored = await control.read(lambda c: c.exec_driver_sql("SELECT replica FROM cost_fleet").all())
    assert stored == [("a1",)]
    control._database.close()
