import asyncio
import json
import subprocess

import httpx

from tests.support.gateway import CHAT, chat_body
from tests.support.serve import BACKSTAY, serve, wait_until

KEY = "Zq81xVu4hT0pLm27aa"


def command(*words):
    return subprocess.run([*BACKSTAY, "slo", *words, "--json"], capture_output=True, check=False)


async def test_the_admin_port_and_the_commands_report_what_callers_got(lab, tmp_path):
    config = {
        "replicas": [(await lab.sim()).url],
        "tenants": {"acme": {"keys": [KEY], "rate": {"per_second": 0.001, "burst": 3}}},
        "slos": [
            {"name": "strict", "target": "90%"},
            {"name": "fair", "target": 0.99, "over_quota": "apart"},
        ],
    }

    def call():
        with serve(config, state=tmp_path) as served, httpx.Client(trust_env=False) as client:
            for key in [KEY] * 4 + ["wrong"]:
                client.post(served.url + CHAT, json=chat_body(), headers={"x-api-key": key})

            def settled():
                found = client.get(f"{served.admin_url}/api/slo").json()
                return found[0]["excluded"] and found[0]["eligible"] == 4 and found

            found = wait_until(settled, "every record")
            assert client.get(f"{served.admin_url}/api/slo?month=soon").status_code == 400
            schemas = client.get(f"{served.admin_url}/api/openapi.json").json()["components"]
            assert "burn" in schemas["schemas"]["SloReport"]["properties"]
            return found

    found = await asyncio.to_thread(call)
    assert [(r["name"], r["good"], r["bad"], r["burn"], r["excluded"]) for r in found] == [
        ("strict", 3, 1, 2.5, {"unauthenticated": 1}),
        ("fair", 3, 0, 0, {"over_quota": 1, "unauthenticated": 1}),
    ]
    gate = command("gate", "--state", tmp_path)
    assert gate.returncode == 1
    assert [r["burn"] for r in json.loads(gate.stdout)["objectives"]] == [2.5, 0]
