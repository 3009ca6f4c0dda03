"""The gateway's half, with a scripted server in the admin port's place."""

import asyncio
from urllib.parse import parse_qsl, urlsplit

import pytest

from backstay.gateway import feedback
from backstay.records.pseudonym import pseudonym
from tests.support.gateway import code, until

ID = "req_" + "0" * 24
REPORT = {"request_id": ID, "category": "wrong_source"}
TENANTS = {"acme": {"keys": ["a"], "rate": {"per_second": 0.001}}, "other": {"keys": ["o"]}}


@pytest.fixture
def start(lab):
    async def start(status=202, **config):
        admin = await lab.scripted(status and (lambda exchange: exchange.reply({}, status)))
        section = {"listen": admin.url.removeprefix("http://"), "token": "t"}
        return await lab.gateway(await lab.sim(), admin=section, tenants=TENANTS, **config), admin

    return start


def send(gateway, body=REPORT, key="a", **headers):
    return gateway.post("/v1/feedback", body, {"x-api-key": key, **headers})


async def test_a_report_goes_on_with_its_tenant_and_leaves_no_trace_in_the_gateway(start):
    gateway, admin = await start()
    reply = await send(gateway, **{"x-backstay-user": "ada"})
    assert (reply.status_code, reply.json()) == (202, REPORT | {"status": "received"})
    sender = {"tenant": "acme", "user": pseudonym(b"s" * 32, "acme", "ada")}
    assert dict(parse_qsl(urlsplit(admin.seen[0].path).query)) == REPORT | sender
    assert admin.seen[0].headers["authorization"] == "Bearer t"
    assert code(await send(gateway, key="wrong")) == (401, "invalid_api_key")
    assert code(await gateway.client.get("/v1/feedback")) == (405, "method_not_allowed")
    assert gateway.records == []
    assert (await gateway.chat(headers={"x-api-key": "a"})).status_code == 200


async def test_anything_but_an_id_and_a_category_is_refused_and_not_said_back(start):
    gateway, admin = await start()
    for body, status, said in [
        (REPORT | {"comment": "private"}, 400, "no free text, and no field 'comment'"),
        (REPORT | {"tenant": "other"}, 400, "no field 'tenant'"),
        (REPORT | {"category": "private"}, 400, "one of wrong_answer, wrong_source"),
        (REPORT | {"category": ["private"]}, 400, "one of"),
        ({"category": "unsafe"}, 400, "'request_id' is required"),
        (REPORT | {"request_id": "private"}, 404, "x-request-id"),
        (REPORT | {"comment": "private" * 10_000}, 413, "no free text"),
        *((raw, 400, "not a JSON object") for raw in (b"", b"[]", b'{"\xff":1}', b'{"\\ud800":1}')),
        (b'{"a":' + b"[" * 60_000, 400, "not a JSON object"),
    ]:
        reply = await send(gateway, body)
        assert reply.status_code == status and said in reply.text and "private" not in reply.text
    assert admin.seen == []


async def test_each_tenant_has_its_own_rate_which_a_reload_does_not_refill(start):
    gateway, _ = await start(feedback={"per_second": 0.001, "burst": 2})
    assert [(await send(gateway)).status_code for _ in range(2)] == [202, 202]
    await gateway.gateway.reconfigure(gateway.gateway._config)
    refused = await send(gateway)
    assert code(refused) == (429, "rate_limited") and int(refused.headers["retry-after"]) > 1
    assert (await send(gateway, key="o")).status_code == 202


async def test_reports_in_flight_are_bounded_for_a_tenant_and_for_all(start, monkeypatch):
    monkeypatch.setattr(feedback, "MAX_IN_FLIGHT_FOR_ONE", 2)
    monkeypatch.setattr(feedback, "MAX_IN_FLIGHT", 3)
    monkeypatch.setattr(feedback, "WAIT_S", 60)
    gateway, admin = await start(None)
    held = [send(gateway, key=key) for key in "aao"]
    await until(lambda: len(admin.seen) == 3)
    assert code(await send(gateway)) == (429, "tenant_concurrency")
    assert code(await send(gateway, key="o")) == (503, "overloaded")
    admin.answer = lambda exchange: exchange.reply({}, 202)
    for exchange in admin.seen:
        admin.answer(exchange)
    assert {reply.status_code for reply in await asyncio.gather(*held)} == {202}
    assert (await send(gateway)).status_code == 202


@pytest.mark.parametrize("fault", ["hangs", "resets", 401, 503])
async def test_a_control_process_that_fails_is_a_503_to_retry(start, monkeypatch, fault):
    monkeypatch.setattr(feedback, "WAIT_S", 0.05)
    gateway, admin = await start(fault if isinstance(fault, int) else None)
    if fault == "resets":
        admin.answer = lambda exchange: exchange.reset()
    reply = await send(gateway)
    assert code(reply) == (503, "unavailable") and reply.headers["retry-after"] == "5"


async def test_a_full_quarantine_is_a_429(start):
    gateway, _ = await start(429)
    assert code(await send(gateway)) == (429, "queue_full")
