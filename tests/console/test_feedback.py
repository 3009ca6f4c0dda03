import asyncio
import time

import httpx
import pytest

from backstay.backends.database import Unusable
from backstay.config.schema import Config
from backstay.console import feedback
from backstay.console.control import Control
from backstay.storage.state import StateFolder
from tests.support.feedback import on_disk, report
from tests.support.gateway import CHAT, chat_body, code
from tests.support.ledger import ended, filled
from tests.support.scripted import completion
from tests.support.serve import serve

NOW = 1_800_000_000.0


def feature_in(folder, clock, **section):
    config = Config(replicas=[{"url": "http://a.invalid"}], feedback=section)
    control = Control(config, StateFolder(folder), b"s" * 32, None)
    return feedback.FeedbackFeature(control, clock), control


async def test_the_sweep_warns_of_a_full_tenant_and_erases_after_seven_days(tmp_path):
    database, request, now = filled(tmp_path), ended(NOW), NOW + 7 * 86400 - 1
    report(database, request, now=NOW)
    database.close()
    feature, control = feature_in(tmp_path, lambda: now, max_per_tenant=1)
    await feature.sweep()
    assert "from acme are refused" in control.warnings["feedback"]
    assert request.id.encode() in on_disk(tmp_path)
    now += 1
    await feature.sweep()
    assert control.warnings == {} and request.id.encode() not in on_disk(tmp_path)


async def test_the_sweep_outlives_a_broken_ledger(tmp_path):
    (tmp_path / "ledger.sqlite").write_bytes(b"rubbish" * 1000)
    feature, control = feature_in(tmp_path, time.time)
    await feature.sweep()
    assert "cannot be erased" in control.warnings["feedback"]


async def test_an_id_is_not_called_unknown_while_the_ledger_is_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(feedback, "JOURNAL_WAIT_S", 0.3)
    filled(tmp_path, [ended(NOW - 1)]).close()
    feature, _ = feature_in(tmp_path, lambda: NOW)
    with pytest.raises(Unusable, match="behind"):
        await feature.take("acme", "req_" + "f" * 24, "unsafe")


async def test_a_report_goes_from_a_caller_to_the_release_gate(lab):
    engine = await lab.scripted(lambda exchange: exchange.reply(completion("It is Lyon.")))
    config = {
        "replicas": [{"url": engine.url, "name": "a1", "engine": "openai", "version": "v2"}],
        "tenants": {"acme": {"keys": ["key-of-acme"]}, "other": {"keys": ["key-of-other"]}},
        "canary": {"enabled": False},
    }
    serving = serve(config)
    served = await asyncio.to_thread(serving.__enter__)
    try:
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            ids = await report_as_callers(http, served.url)
            token = StateFolder(served.state).admin_token()
            http.base_url = served.admin_url + "/api/feedback"
            assert (await http.post("/reject", params={"request_id": ids[0]})).status_code == 401
            http.headers["authorization"] = f"Bearer {token}"
            await review_as_a_console(http, ids)
            spec = (await http.get(served.admin_url + "/api/openapi.json")).json()
        assert {"Draft", "CaseFile", "Summary"} <= spec["components"]["schemas"].keys()
        assert (await asyncio.to_thread(served.status))["totals"]["requests"] == 3
    finally:
        await asyncio.to_thread(serving.__exit__, None, None, None)


async def report_as_callers(http, url):
    def send(id, tenant="acme"):
        body = {"request_id": id, "category": "wrong_source"}
        return http.post(url + "/v1/feedback", json=body, headers={"x-api-key": f"key-of-{tenant}"})

    ids = []
    for user in ("ada", "bo", "cy"):
        headers = {"x-api-key": "key-of-acme"}
        answer = await http.post(url + CHAT, json=chat_body(user=user), headers=headers)
        ids.append(answer.headers["x-request-id"])
        assert (await send(ids[-1])).status_code == 202  # before the journal's next flush
    assert (await send(ids[0])).status_code == 202
    foreign, unknown = await asyncio.gather(send(ids[0], "other"), send("req_" + "0" * 24))
    assert code(foreign) == (404, "request_not_found") and foreign.content == unknown.content
    return ids


async def review_as_a_console(http, ids):
    async def post(path, body=None, **query):
        return await http.post(path, params=query, json=body)

    summary = (await http.get("/summary")).json()
    assert (summary["requests"], summary["reports"]) == (3, 3)
    assert (await post("/run", version="v2")).json()["ok"] is False
    assert (await post("/reject", request_id=ids[0])).status_code == 200
    assert code(await post("/reject", request_id="nope")) == (404, "not_found")
    asked = [{"role": "user", "content": "Where?"}]
    draft = {"name": "city", "reason": "Wrong city", "messages": asked, "must_hold": ["lyon"]}
    assert (await post("/cases", draft | {"user": "bo"}, request_id=ids[1])).status_code == 400
    assert (await post("/cases", draft, request_id=ids[1])).json()["model"] == "sim"
    assert (await post("/forget", tenant="acme", user="cy")).json() == {"count": 1}
    states = {own["request_id"]: own["state"] for own in (await http.get("/reports")).json()}
    assert states == {ids[0]: "rejected", ids[1]: "case_written"}
    assert (await post("/run", version="v2")).json()["ok"] is True

    exported = (await http.get("/cases")).json()
    assert (await http.delete("/cases", params={"name": "city"})).json() == {"count": 1}
    exported["cases"][0]["must_hold"] = ["Paris"]
    assert (await post("/import", exported)).json() == {"count": 1}
    assert (await post("/run", replica="a1")).json()["failed"] == 1
    assert (await post("/run", replica="http://a.invalid")).status_code == 400
