import asyncio
import contextlib
import threading

import httpx
import msgspec
import pytest

from backstay.config.schema import Config
from backstay.console import follower as following
from backstay.console.adviser import Adviser
from backstay.console.app import admin_app
from backstay.console.follower import Follower
from backstay.storage import segments
from backstay.storage.journal_reader import JournalReader
from backstay.storage.journal_writer import SegmentFiles
from backstay.storage.state import StateFolder
from tests.console.samples import gateway_status
from tests.storage.samples import record

TOKEN = "the-admin-token-of-this-test"


@pytest.fixture
def admin(tmp_path):
    @contextlib.asynccontextmanager
    async def client(gateway=None, reader=None, allowed_hosts=(), **section):
        config = Config(
            replicas=[{"url": "http://127.0.0.1:8000"}],
            admin={"token": TOKEN, **section},
            allowed_hosts=allowed_hosts,
        )

        async def ask_gateway(advice=None):
            return gateway

        follower = Follower(reader or JournalReader(tmp_path))
        app = admin_app(
            config,
            follower,
            ask_gateway=ask_gateway,
            adviser=Adviser(StateFolder(tmp_path), ask_gateway),
            ask_pardon=None,
            ask_reload=None,
            started_s=0,
            warnings=["weak"],
        )
        task = asyncio.create_task(follower.run())
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8081") as http:
            yield http
        task.cancel()

    return client


async def test_status_counts_all_that_the_journal_holds_at_that_moment(admin, tmp_path):
    batch = [record(), record(outcome="bad", reason="timeout")]
    async with admin(gateway_status(records_lost=3, warnings=["weak"])) as http:
        assert (await http.get("/api/status")).json()["totals"]["requests"] == 0
        SegmentFiles(tmp_path).write(segments.frame(msgspec.msgpack.encode(batch)))
        status = (await http.get("/api/status")).json()
    assert status["ready"]
    assert status["gateway"]["replicas"][0]["name"] == "a1"
    assert status["totals"]["by_outcome"] == {"good": 1, "bad": 1}
    assert status["totals"]["by_reason"] == {"timeout": 1}
    assert status["warnings"] == ["weak", "records lost: 3; totals and metrics lack them"]


@pytest.mark.parametrize(
    ("gateway", "reason"),
    [
        (None, "does not answer"),
        (gateway_status(ready=False), "no replica"),
        (gateway_status(ready=False, draining=True), "stopping"),
    ],
)
async def test_status_says_why_the_gateway_cannot_serve(admin, gateway, reason):
    async with admin(gateway) as http:
        status = (await http.get("/api/status")).json()
    assert not status["ready"]
    assert reason in status["reason"]


async def test_a_hung_journal_leaves_counts_out_and_the_rest_in(admin, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "CATCH_UP_S", 0.01)
    freed = threading.Event()

    class Hung(JournalReader):
        def read(self):
            freed.wait()
            return []

    try:
        async with admin(gateway_status(), Hung(tmp_path)) as http:
            status, metrics = (await http.get("/api/status")).json(), await http.get("/metrics")
    finally:
        freed.set()
    assert (status["ready"], status["totals"]) == (True, None)
    assert "backstay_gateway_up 1" in metrics.text
    assert "backstay_requests_total" not in metrics.text


async def test_the_openapi_schemas_name_exactly_the_keys_that_are_sent(admin):
    async with admin(gateway_status()) as http:
        spec = (await http.get("/api/openapi.json")).json()
        readable = [path for path, methods in spec["paths"].items() if "get" in methods]
        replies = {path: await http.get(path) for path in readable}

    def check(value, schema):
        if "$ref" in schema:
            check(value, spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        elif "anyOf" in schema and value is not None:
            check(value, next(one for one in schema["anyOf"] if one.get("type") != "null"))
        elif "properties" in schema:
            assert value.keys() == schema["properties"].keys()
            for key, item in value.items():
                check(item, schema["properties"][key])
        elif "items" in schema:
            for item in value:
                check(item, schema["items"])

    assert replies.keys() == {"/api/", "/healthz", "/metrics", "/api/status"}
    for path, reply in replies.items():
        content = spec["paths"][path]["get"]["responses"][str(reply.status_code)]["content"]
        schema = content[reply.headers["content-type"].partition(";")[0]]["schema"]
        if path in ("/healthz", "/api/status"):
            assert "$ref" in schema
            check(reply.json(), schema)
        assert path in replies["/api/"].text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"host": "LOCALHOST:9000"}, 200),
        ({"host": "[::1]:8081"}, 200),
        ({"host": "ops.example:8081"}, 200),
        ({"host": "rebound.example:8081"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"host": "[broken"}, 403),
        ({"host": "rebound.example", "authorization": f"bearer {TOKEN}"}, 200),
        ({"origin": "http://127.0.0.1:8081"}, 200),
        ({"origin": "https://ops.example"}, 200),
        ({"origin": "http://127.0.0.1:3000"}, 403),
        ({"origin": "https://elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
    ],
)
async def test_loopback_needs_no_token_but_a_known_host_and_origin(admin, headers, status):
    async with admin(allowed_hosts=["ops.example"]) as http:
        assert (await http.get("/api/status", headers=headers)).status_code == status


@pytest.mark.parametrize(
    "path", ["/api/", "/healthz", "/metrics", "/api/status", "/api/openapi.json"]
)
async def test_another_address_needs_the_token(admin, path):
    async with admin(listen="0.0.0.0:8081") as http:
        for wrong in (b"", b"Bearer", b"Bearer wrong", b"Bearer \xff", f"Basic {TOKEN}".encode()):
            reply = await http.get(path, headers={b"authorization": wrong})
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
        assert (await http.get(path, headers={"authorization": f"Bearer {TOKEN}"})).is_success


async def test_an_open_port_may_be_read_by_any_name_but_not_written_to(admin):
    async with admin(listen="0.0.0.0:8081", allow_unauthenticated=True) as http:
        assert (await http.get("/metrics", headers={"host": "backstay.svc"})).is_success
        assert (await http.get("/metrics", headers={"origin": "http://x.example"})).is_client_error
        assert (await http.post("/api/status")).status_code == 401
        assert "GET /" in (await http.get("/nope")).json()["error"]["message"]
