"""The timeline and the charts of a real `serve`."""

import asyncio
import contextlib
import json
import os
import signal

import httpx

from tests.support.gateway import CHAT, chat_body
from tests.support.receiver import webhook
from tests.support.serve import serve, wait_until

KEY, PROMPT = "key-of-this-test-0123456789", "a private question"


async def test_the_story_outlives_both_processes_and_holds_no_prompt_or_key(lab, tmp_path):
    sims = [await lab.sim() for _ in "ab"]
    sims[0].set_fault("cut", after_tokens=3, count=1)
    with webhook() as hook:
        config = {
            "replicas": [{"name": n, "url": sim.url} for n, sim in zip("ab", sims, strict=True)],
            "canary": {"enabled": False},
            "alerts": {"receivers": {"hook": {"url": hook.url}}},
        }
        await asyncio.to_thread(follow, config, tmp_path / "backstay.yaml")


def follow(config, path):
    path.write_text(json.dumps(config))
    with serve(path) as served, httpx.Client(trust_env=False, timeout=60) as http:
        http.base_url = served.admin_url
        http.headers["connection"] = "close"  # the process that holds it will be killed
        token = (served.state / "admin-token").read_text().strip()
        http.headers["authorization"] = f"Bearer {token}"

        def told(kind):
            return [event for event in http.get("/api/timeline").json() if event["kind"] == kind]

        def has_charts():
            series = http.get("/api/charts?window=5m&model=sim").json()["series"]
            return any(series["first_token_p99_s"]) and 0 in series["queued"]

        http.post("/api/drain?replica=b").raise_for_status()
        config["replicas"][1]["api_key"] = KEY
        path.write_text(json.dumps(config))
        http.post("/api/reload").raise_for_status()
        http.post("/api/alerts/test").raise_for_status()
        wait_until(lambda: told("reload"))

        os.kill(control_pid := served.control_pid, signal.SIGSTOP)
        try:
            body, headers = chat_body(PROMPT, stream=True), {"x-api-key": KEY}
            reply = httpx.post(
                served.url + CHAT, json=body, headers=headers, timeout=60, trust_env=False
            )
            wait_until(served.records)
            os.kill(served.gateway_pid, signal.SIGKILL)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(control_pid, signal.SIGKILL)
        wait_until(lambda: served.control_pid != control_pid)
        wait_until(lambda: len(told("gateway")) == 2 and has_charts())

        assert [event["level"] for event in told("gateway")] == ["warning", "info"]
        assert [event["request_id"] for event in told("failover")] == [
            reply.headers["x-request-id"]
        ]
        assert [event["subject"] for event in told("drain")] == ["b"]
        assert told("reload")[0]["text"] == "the config was reloaded: replicas.b.api_key changed"
        tests = [event for event in told("alert") if "a test of alert delivery" in event["text"]]
        assert len(tests) == 1
        whole = http.get("/api/timeline").text
        assert KEY not in whole and PROMPT not in whole
        for route in ("timeline?window=x", "timeline?limit=0", "charts?window=9d"):
            assert http.get(f"/api/{route}").status_code == 400
