import asyncio
import json
import os
import subprocess
from xml.etree import ElementTree

import httpx
import pytest
from typer.testing import CliRunner

from backstay.cli.main import app
from backstay.ledger import drills, requests
from backstay.ledger.store import ledger_in
from backstay.records.problem import Problem
from tests.support.serve import BACKSTAY, serve

KEY = "Zq81xVu4hT0pLm27aa"
CONFIG = """
replicas:
  - {url: "http://127.0.0.1:9", name: "<a>[red]&", zone: one}
  - {url: "http://127.0.0.1:10", name: "<b>[red]&", zone: one}
drills: {each: {replica-kill: {recover_within: 50s}}}
"""


def drill(*words):
    return CliRunner().invoke(app, ["drill", *map(str, words)])


async def test_drills_on_real_sockets_are_reported_and_then_listed_by_the_admin_port(lab, tmp_path):
    (config := tmp_path / "config.yaml").write_text(CONFIG)
    state, report, url = tmp_path / "state", tmp_path / "drills.xml", (await lab.sim()).url

    def run():
        names = ["replica-kill", "greedy-user", "zone-loss"]
        flags = ["--config", config, "--state", state, "--junit", report, "--json"]
        done = subprocess.run(
            [*BACKSTAY, "drill", *names, *flags], capture_output=True, check=False
        )
        with serve({"replicas": [url]}, state=state) as served:
            listed = httpx.get(f"{served.admin_url}/api/drills", trust_env=False).json()
            refused = httpx.get(f"{served.admin_url}/api/drills?limit=0", trust_env=False)
        return done, listed, refused.status_code

    done, listed, status = await asyncio.to_thread(run)
    assert (done.returncode, done.stderr, status) == (1, b"", 400)
    kill, greedy, zone = json.loads(done.stdout)
    assert [kill["passed"], greedy["passed"], zone["passed"]] == [True, False, None]
    assert kill["answers"] > kill["answers_lost"] == 0
    assert listed == [greedy, kill]
    suite = ElementTree.parse(report).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert suite.find("testcase/system-out").text == kill["summary"]


def test_a_named_drill_that_does_not_apply_exits_1_and_says_why(tmp_path):
    (config := tmp_path / "config.yaml").write_text(CONFIG)
    words = ["drill", "zone-loss", "--config", config, "--no-record"]
    done = subprocess.run([*BACKSTAY, *words], capture_output=True, check=False, cwd=tmp_path)
    assert done.returncode == 1
    assert b"does not apply" in done.stdout
    assert b"every replica may be in one zone" in done.stdout
    assert list(tmp_path.iterdir()) == [config]


def test_the_list_needs_no_config():
    assert "rolling-upgrade" in drill("--list").output
    assert len(json.loads(drill("--list", "--json").output)) == 12


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["kill"], "there is no drill 'kill'; choose from pasted-manual"),
        (["--recover-within", "soon"], "--recover-within: write a positive duration"),
        (["--junit", "/nowhere/drills.xml"], "--junit: cannot write"),
        (["--state", "/dev/null/state"], "cannot use the state folder"),
    ],
)
def test_bad_input_is_refused_before_any_drill(tmp_path, words, said):
    (config := tmp_path / "config.yaml").write_text(CONFIG)
    problem = drill("--config", config, *words).exception
    assert isinstance(problem, Problem)
    assert said in str(problem)


@pytest.mark.long
async def test_a_staging_gateway_is_drilled_through_its_admin_port(lab, tmp_path):
    urls = [(await lab.sim(token_gap_s=0.02, answer_tokens=64)).url for _ in range(2)]
    config = {"replicas": urls, "tenants": {"qa": {"keys": [KEY]}}, "drills": {"allow": True}}

    def run():
        with serve(config, state=tmp_path) as served:
            route = f"{served.admin_url}/api/drills/inject?mark={'a' * 32}&lasts_s=9"
            assert httpx.post(route, trust_env=False).status_code == 401
            words = ["replica-kill", "--staging", served.url, "--state", tmp_path, "--json"]
            env = os.environ | {"BACKSTAY_DRILL_KEY": KEY}
            return subprocess.run([*BACKSTAY, "drill", *words], capture_output=True, env=env)

    done = await asyncio.to_thread(run)
    assert (done.returncode, done.stderr) == (0, b""), done.stdout
    (result,) = json.loads(done.stdout)
    with ledger_in(tmp_path) as ledger, ledger.reading() as connection:
        assert [own.target for own in drills.recent(connection, 9)] == ["staging"]
        records = list(requests.read(connection, requests.ended_in(0, 2**40)))
    assert [record.drill for record in records] == [True] * (result["answers"] + 1)


@pytest.mark.long
async def test_a_gateway_that_allows_no_drills_refuses_them(lab, tmp_path):
    urls = [(await lab.sim()).url for _ in range(2)]

    def run():
        with serve({"replicas": urls}, state=tmp_path) as served:
            words = ["drill", "replica-kill", "--staging", served.url, "--state", tmp_path]
            return subprocess.run([*BACKSTAY, *words], capture_output=True), served.records()

    done, records = await asyncio.to_thread(run)
    assert (done.returncode, records) == (2, [])
    assert b"drills.allow" in done.stderr
