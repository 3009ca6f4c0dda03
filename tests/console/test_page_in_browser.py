"""The console in Chromium, against a real `serve`."""

import re
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings
from tests.support.browser import beside, chromium, tab
from tests.support.serve import PATIENCE_S, serve

pytestmark = pytest.mark.real
expect.set_options(timeout=PATIENCE_S * 1000)

ADMIN, READ, KEY = "the-admin-token-of-this-test", "the-read-token-of-this-test", "k" * 24


def hostile(word):
    return f'<u id="made">{word}</u>&amp;'


MODEL, TENANT, LANE, ZONE = map(hostile, ["model", "tenant", "lane", "zone"])
NAMES = [hostile("one"), hostile("two")]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def fleet():
    servers = {name: SimServer(SimSettings(model=MODEL, answer_tokens=200)) for name in NAMES}
    with beside(servers.values()) as run:
        config = {
            "admin": {"token": ADMIN, "read_token": READ},
            "replicas": [{"name": n, "url": s.url, "zone": ZONE} for n, s in servers.items()],
            "tenants": {TENANT: {"keys": [KEY]}},
            "lanes": [{"name": LANE, "max_input_tokens": 2048}],
            "costs": {"gpu_hour": 2},
        }
        with serve(config) as served:
            yield SimpleNamespace(url=served.url, admin=served.admin_url, servers=servers, run=run)


@pytest.fixture
def page(browser):
    with tab(browser) as (page, errors):
        yield page
        assert page.locator("#made").count() == 0
        assert errors == []


def state_of(page, name):
    return page.locator(".replica", has_text=name).locator(".pill")


def test_a_failure_is_seen_and_its_resumed_request_is_followed(fleet, page):
    page.goto(f"{fleet.admin}/#token={ADMIN}")
    expect(page.locator("#served")).to_contain_text("No request has come yet")
    expect(page.locator("#charts")).to_contain_text("No request has ended")
    expect(page.locator("#broken .body")).to_have_text("Nothing.")
    assert ADMIN not in page.url

    body = {"model": MODEL, "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
    with httpx.Client(base_url=fleet.url, headers={"x-api-key": KEY}, trust_env=False) as http:
        http.timeout = PATIENCE_S
        with http.stream("POST", "/v1/chat/completions", json=body) as reply:
            lines = reply.iter_lines()
            for _ in range(10):
                next(lines)
            victim = next(name for name, server in fleet.servers.items() if server.stats().running)
            fleet.run(fleet.servers[victim].kill())
            assert "data: [DONE]" in list(lines)
        request_id = reply.headers["x-request-id"]
        report = {"request_id": request_id, "category": "outdated"}
        http.post("/v1/feedback", json=report).raise_for_status()

    expect(state_of(page, victim)).to_have_text("down")
    expect(page.locator("#broken")).to_contain_text(f"{victim} is down")
    expect(page.locator("#mend")).to_contain_text("Check its engine")
    fleet.run(fleet.servers[victim].start())

    page.locator(f'#timeline a[href$="{request_id}"]').first.click()
    expect(page.locator("#story")).to_contain_text("resumed 1 time")
    survivor = next(name for name in NAMES if name != victim)
    expect(page.locator("#story .attempt b")).to_have_text([victim, survivor])
    expect(page.locator("#story .attempt .pill")).to_have_text(["broken", "ok"])
    page.keyboard.press("Escape")

    expect(state_of(page, victim)).to_have_text("ready")
    page.reload()
    expect(page.locator("#served .verdict")).to_have_text("Yes")
    expect(page.locator("#broken .body")).to_have_text("Nothing.")
    expect(page.locator("#plots .js-plotly-plot")).to_have_count(8)
    shown = {"fleet": ZONE, "timeline": victim, "verdicts": MODEL, "sizes": LANE, "cost": TENANT}
    for panel, name in (shown | {"feedback": TENANT}).items():
        expect(page.locator(f"#{panel}")).to_contain_text(name)
    expect(page.locator("main .problem")).to_have_count(0)

    page.get_by_role("button", name="Reject").click()
    page.locator("#confirm .primary").click()
    expect(page.locator("#feedback")).to_contain_text("No report waits")
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.locator("#fleet").bounding_box()["width"] <= 360


def test_a_drain_by_keyboard_takes_the_admin_token(fleet, page):
    page.goto(fleet.admin)
    page.get_by_role("button", name=f"Drain {NAMES[0]}").press("Enter")
    for token, answer in [("wrong", "neither"), (READ, "only reads")]:
        page.get_by_label("Token", exact=True).fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("#token .problem")).to_contain_text(answer)
    page.get_by_label("Token", exact=True).fill(ADMIN)
    page.keyboard.press("Enter")
    expect(page.locator("#confirm h2")).to_have_text(f"Drain {NAMES[0]}?")
    page.locator("#confirm .primary").press("Enter")
    expect(state_of(page, NAMES[0])).to_have_text("drained")

    expect(page.locator("#fleet").get_by_role("button", name="Undrain")).to_be_focused()
    page.keyboard.press("Enter")
    page.locator("#confirm .primary").press("Enter")
    expect(state_of(page, NAMES[0])).to_have_text("ready")


def test_another_origins_page_changes_nothing(fleet, browser):
    with tab(browser) as (page, _):
        page.goto(f"{fleet.admin}/#token={ADMIN}")
        expect(page.locator("#access")).to_contain_text("Admin")
        page.goto(f"{fleet.url}/healthz")
        with page.expect_response(re.compile("/api/drain")) as sent:
            page.evaluate(
                """([admin, replica]) => fetch(
                    `${admin}/api/drain?${new URLSearchParams({replica})}`,
                    {method: "POST", mode: "no-cors", credentials: "include"},
                ).then(() => {})""",
                [fleet.admin, NAMES[0]],
            )
        assert sent.value.status == 401


def test_a_failing_route_spoils_only_its_own_panel_and_silence_is_not_health(fleet, browser):
    with tab(browser) as (page, _):
        broken = {"error": {"message": "the ledger cannot be read"}}
        page.route("**/api/timeline?*", lambda route: route.fulfill(status=503, json=broken))
        page.goto(fleet.admin)
        expect(page.locator("#timeline")).to_contain_text("The ledger cannot be read")
        expect(page.locator(".replica")).to_have_count(2)
        page.route("**/api/status?*", lambda route: route.abort())
        expect(page.locator("#served .verdict")).to_have_text("Unknown")
        expect(page.locator("#fleet .problem")).to_contain_text("This is from")


def test_a_port_that_needs_a_token_asks_for_one_first(fleet, page):
    locked = {"token": None, "may_read": False, "may_change": False}
    page.route("**/api/access?*", lambda route: route.fulfill(json=locked), times=1)
    page.goto(fleet.admin)
    expect(page.locator("#served")).to_contain_text("needs a token")
    page.get_by_label("Token", exact=True).fill(READ)
    page.keyboard.press("Enter")
    expect(page.locator(".replica")).to_have_count(2)
    expect(page.locator("#access")).to_contain_text("Read only")


def test_a_failed_drill_is_shown_with_its_losses_though_others_passed_since(fleet, page):
    run = {"time_s": 1, "name": hostile("drill"), "target": "staging", "passed": False}
    run |= {"answers": 40, "answers_lost": 3, "detect_s": 1.5, "recover_s": None}
    later = [run | {"name": f"later-{i}", "passed": True} for i in range(7)]
    mended = later[0] | {"passed": False}

    def newest(route):
        limit = int(httpx.URL(route.request.url).params["limit"])
        route.fulfill(json=[*later, run, mended][:limit])

    page.route("**/api/drills?*", newest)
    page.goto(fleet.admin)
    expect(page.locator("#drills .pill")).to_have_text(["failed", *["passed"] * 4])
    expect(page.locator("#drills")).to_contain_text("3 of 40 answers lost. To detect: 1.5 s")
    expect(page.locator("#tiers")).to_contain_text("Zone loss")
