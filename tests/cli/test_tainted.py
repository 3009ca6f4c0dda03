import asyncio
import json

import httpx
import msgspec
import pytest
import typer
from typer.testing import CliRunner

from backstay.cli import tainted
from backstay.records.canary import Identity
from backstay.records.problem import Problem
from backstay.records.request import AttemptRecord, RequestRecord
from backstay.records.taint import Taint
from backstay.records.verdict import Verdict
from backstay.storage import segments
from backstay.storage.state import StateFolder
from backstay.storage.taints import TaintWriter
from tests.support.gateway import CHAT, chat_body
from tests.support.serve import serve, wait_until

app = typer.Typer()
app.command(epilog=tainted.EXAMPLE)(tainted.tainted)


def run(state, *flags):
    return CliRunner().invoke(app, ["--state", str(state), *flags], catch_exceptions=False).stdout


def record(name, *attempts, time_s=150, first_token_s=0.1, resumes=0, status=200, tenant="t"):
    tries = [AttemptRecord(each[0], Verdict(each[2:])) for each in attempts]
    head = (name, time_s, "chat", tenant, "m", "", True, status, "good", "")
    return RequestRecord(*head, 0, first_token_s, 5, 1, 1, tries, [], resumes)


@pytest.fixture
def state(tmp_path):
    """Replica a was wrong from 100 to 200."""
    with StateFolder(tmp_path).claim():
        writer = TaintWriter(tmp_path)
        writer.put(Taint("a", Identity("vllm", "m"), 100, 200, "it moved"))
        writer.close(30)
    return tmp_path


def write_segment(state, begun_s, *records, tail=b""):
    (state / "journal").mkdir(exist_ok=True)
    header = segments.HEADER.pack(segments.MAGIC, segments.VERSION)
    content = header + segments.frame(msgspec.msgpack.encode(records)) + tail
    segments.path_of(state / "journal", begun_s * 10**6).write_bytes(content)


def test_it_lists_just_the_requests_that_had_output_from_the_replica_in_the_window(state):
    write_segment(state, 10, record("long before", "a ok", time_s=10))
    write_segment(
        state,
        50,
        record("before", "a ok", time_s=94),
        record("ran into it", "a ok", time_s=96),
        record("elsewhere", "b ok"),
        record("retried here", "b busy", "a ok"),
        record("retried elsewhere", "a broken", "b ok"),
        record("resumed elsewhere", "a moved", "b ok", resumes=1),
        record("resumed here", "b broken", "a ok", resumes=1),
        record("not reached", "b broken", "a unreachable", "c ok", resumes=2),
        record("left midway", "a cancelled"),
        record("left early", "a cancelled", first_token_s=None),
        record("refused", "a rejected", first_token_s=None, status=400),
    )
    write_segment(
        state, 199, record("last", "a ok", time_s=199), record("after", "a ok", time_s=201)
    )
    (report,) = json.loads(run(state, "--json"))
    assert [(request["id"], request["partly"]) for request in report["requests"]] == [
        ("ran into it", False),
        ("retried here", False),
        ("resumed elsewhere", True),
        ("resumed here", True),
        ("left midway", False),
        ("last", False),
    ]
    assert report["is_covered"] and "no longer" not in run(state)


def test_it_says_when_the_journal_no_longer_covers_the_window_or_is_damaged(state):
    assert "no longer covers this window: it is empty" in run(state)
    write_segment(state, 140, record("req_1", "a ok"), tail=segments.frame(b"junk"))
    said = run(state)
    assert "it begins at 1970-01-01T00:02:20.000Z" in said and "damaged" in said and "req_1" in said


def test_a_tenants_name_stays_text(state):
    write_segment(state, 50, record("req_1", "a ok", tenant="[red]\x1b[2J\n"))
    assert r"[red]\x1b[2J\n" in run(state)


def test_a_folder_that_is_not_a_state_folder_is_not_called_clean(tmp_path):
    with pytest.raises(Problem, match="--state"):
        run(tmp_path)
    with StateFolder(tmp_path).claim():
        assert "no replica wrong" in run(tmp_path) and json.loads(run(tmp_path, "--json")) == []


async def test_every_wrong_answer_of_a_real_serve_is_listed_after_it_has_stopped(lab, tmp_path):
    sims = [await lab.sim(answer_tokens=40) for _ in range(2)]
    replicas = [{"name": name, "url": sim.url} for name, sim in zip("ab", sims, strict=True)]
    loop, wrong, never_there = asyncio.get_running_loop(), set(), set()

    def operate():
        with (
            serve({"replicas": replicas, "canary": {"interval": "1s"}}, state=tmp_path) as served,
            httpx.Client(base_url=served.url, trust_env=False, timeout=30) as client,
        ):

            def canaries():
                return [replica["canary"] for replica in served.status()["gateway"]["replicas"]]

            wait_until(lambda: all(canary["state"] == "good" for canary in canaries()))
            right = client.post(CHAT, json=chat_body(temperature=0)).json()["choices"]
            loop.call_soon_threadsafe(sims[0].set_fault, "wrong")
            while not canaries()[0]["quarantines"]:
                reply = client.post(CHAT, json=chat_body(temperature=0))
                if reply.json()["choices"] != right:
                    wrong.add(reply.headers["x-request-id"])
                elif reply.headers["x-backstay-replica"] == "b":
                    never_there.add(reply.headers["x-request-id"])

    await asyncio.to_thread(operate)
    (report,) = json.loads(run(tmp_path, "--json"))
    listed = {request["id"] for request in report["requests"]}
    assert (report["window"]["replica"], report["is_covered"]) == ("a", True)
    assert listed and wrong <= listed and listed.isdisjoint(never_there)
