import asyncio
import json
import os
import signal
import subprocess
import sys

import httpx

from backstay.config.schema import Config
from backstay.console.control import Control
from backstay.console.telemetry import TelemetryFeature
from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings
from backstay.storage.state import StateFolder
from tests.support.collector import Collector, attributes
from tests.support.gateway import chat_body, until
from tests.support.serve import BACKSTAY, serve, wait_until

KEY, PROMPT, USER = "key-of-this-test-0123456789", "a private question", "a-private-name"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def test_without_the_extra_status_says_how_to_install_it(tmp_path, monkeypatch):
    async def no_gateway():
        return None

    monkeypatch.setitem(sys.modules, "backstay.console.traces", None)
    nowhere = "http://127.0.0.1:1"
    config = Config(replicas=[{"url": nowhere}], telemetry={"traces": {"endpoint": nowhere}})
    control = Control(config, StateFolder(tmp_path), b"", no_gateway)
    running = asyncio.create_task(TelemetryFeature(control).run())
    await until(lambda: control.warnings)
    running.cancel()
    assert "pip install 'backstay[otlp]'" in control.warnings["traces"]


async def test_a_request_has_one_id_in_its_reply_line_trace_and_story(tmp_path):
    async with SimServer(SimSettings(token_gap_s=0.001), "127.0.0.1", 0) as sim:
        with Collector() as collector:
            await asyncio.to_thread(follow_requests, sim.url, collector, tmp_path)


def follow_requests(engine_url, collector, folder):
    telemetry = {"log_format": "json", "log_requests": True, "traces": {"endpoint": collector.url}}
    config = {"replicas": [engine_url], "tenants": {"acme": {"keys": [KEY]}}}
    path = folder / "backstay.yaml"
    path.write_text(json.dumps(config | {"telemetry": telemetry}))
    with serve(path) as served, httpx.Client(trust_env=False, timeout=60) as http:

        def ask():
            headers = {"x-api-key": KEY, "traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
            body = chat_body(PROMPT, stream=True, user=USER)
            reply = http.post(f"{served.url}/v1/chat/completions", json=body, headers=headers)
            return reply.raise_for_status().headers["x-request-id"]

        def lines():
            return [json.loads(line) for line in served.log.split("\n")[:-1]]

        def logged():
            return [line["request_id"] for line in lines() if line["message"] == "request"]

        def traced():
            wholes = (span for span in collector.spans if span.name == "chat sim")
            return [attributes(span)["backstay.request_id"] for span in wholes]

        ids = [ask()]
        wait_until(lambda: logged() and traced())
        os.kill(served.control_pid, signal.SIGKILL)
        ids.append(ask())
        wait_until(lambda: ids[1] in logged() and ids[1] in traced())

        story = http.get(f"{served.admin_url}/api/requests/{ids[0]}").json()
        assert (story["trace_id"], story["attempts"][0]["verdict"]) == (TRACE, "ok")
        top = http.get(f"{served.admin_url}/api/top?by=time&tenant=acme").json()
        assert {found["request_id"] for found in top["requests"]} == set(ids)
        for route, status in (("requests/req_0", 404), ("top?by=x", 400), ("top?limit=x", 400)):
            assert http.get(f"{served.admin_url}/api/{route}").status_code == status
        assert 'backstay_model_desired_replicas{model="sim"} 1.0' in served.metrics()
        shown = subprocess.run([*BACKSTAY, "status", "--state", served.state], capture_output=True)
        assert b"sim is fine: " in shown.stdout

        path.write_text(json.dumps(config))
        served.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "log_format cannot change" in served.log)

        ids.append(ask())
        served.process.terminate()
        served.process.wait(60)
        assert logged() == traced() == ids
        assert {line["process"] for line in lines()} >= {"serve", "control"}
        written = served.log.encode() + b"".join(body for _, _, body in collector.calls)
        assert not [secret for secret in (KEY, PROMPT, USER) if secret.encode() in written]
