import re
from types import SimpleNamespace

import httpx
import pytest

from backstay.config.schema import Config
from backstay.console.app import admin_app
from backstay.console.page import STATIC, PageFeature

ADMIN, READ = "the-admin-token-of-this-test", "the-read-token-of-this-test"


def client(listen="0.0.0.0:8081", token=None):
    config = Config(
        replicas=[{"url": "http://127.0.0.1:8000"}],
        admin={"listen": listen, "token": ADMIN, "read_token": READ},
    )
    app = admin_app(
        config,
        None,
        **dict.fromkeys(["ask_gateway", "adviser", "ask_pardon", "ask_reload"]),
        started_s=0,
        warnings=[],
        routers=[PageFeature(SimpleNamespace(config=config)).router],
    )
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(app),
        base_url="http://127.0.0.1:8081",
        headers={"authorization": f"Bearer {token}"} if token else {},
    )


async def test_the_page_loads_without_a_token_and_may_not_be_framed():
    async with client() as http:
        page, script = await http.get("/"), await http.get("/console/plotly.js")
        again = await http.get(
            "/console/plotly.js", headers={"if-none-match": script.headers["etag"]}
        )
        assert (await http.get("/api/")).status_code == 401
    policy = page.headers["content-security-policy"]
    assert "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert page.headers["content-type"].startswith("text/html")
    assert "plotly.js v" in script.text[:100]
    assert (again.status_code, again.content) == (304, b"")


@pytest.mark.parametrize("name", ["nope.js", "..%2Fpage.py", "%2E%2E/healthz", "%00", ""])
async def test_no_other_file_or_route_is_public(name):
    async with client() as http:
        assert (await http.get(f"/console/{name}")).status_code == 404


@pytest.mark.parametrize(
    ("listen", "token", "access"),
    [
        ("0.0.0.0:8081", None, [None, False, False]),
        ("0.0.0.0:8081", "wrong", [None, False, False]),
        ("0.0.0.0:8081", READ, ["read", True, False]),
        ("0.0.0.0:8081", ADMIN, ["admin", True, True]),
        ("127.0.0.1:8081", None, [None, True, False]),
    ],
)
async def test_the_page_is_told_what_it_may_do(listen, token, access):
    async with client(listen, token) as http:
        assert list((await http.get("/api/access")).json().values()) == access


async def test_the_read_token_reads_and_changes_nothing():
    async with client(token=READ) as http:
        paths = (await http.get("/api/openapi.json")).json()["paths"]
        changes = [(m, path) for path, methods in paths.items() for m in methods if m != "get"]
        replies = [await http.request(*change) for change in changes]
    assert ("post", "/api/drain") in changes
    assert {reply.status_code for reply in replies} == {403}
    assert "only reads" in replies[0].text


def test_no_script_makes_elements_from_text():
    scripts = list(STATIC.glob("*.js"))
    assert scripts
    for script in scripts:
        assert not re.search(r"(inner|outer|Adjacent)HTML|document\.write", script.read_text())
