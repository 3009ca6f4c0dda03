"""The ledger of a real `serve`, held to what its callers counted themselves."""

import asyncio
import json
import math
import os
import shutil
import signal
import subprocess
import time
from collections import Counter

import httpx

from backstay.ledger import coverage, requests, totals
from backstay.ledger.store import ledger_in
from tests.support import judge
from tests.support.gateway import CHAT, chat_body
from tests.support.serve import BACKSTAY, has_exited, serve, wait_until

TENANTS = {"t": {"keys": ["t" * 32]}, "poor": {"keys": ["p" * 32], "rate": {"per_second": 2}}}
FAULTS = (("cut", {"after_tokens": 3}), ("error", {"rate": 0.7}), ("abort", {"after_tokens": 5}))


async def ask(client, number):
    """The request's id and outcome as its caller saw them, and the usage that it was told."""
    key = "wrong" if number % 23 == 0 else "p" * 32 if number % 5 == 0 else "t" * 32
    kind = "JSON" if number % 4 == 0 else "text"
    body = judge.request(kind, str(number), stream=number % 3 > 0)
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    if number % 19 == 0:
        body["messages"] = "no list"
    if leaves := number % 17 == 0:
        body |= {"max_tokens": 5000, "ignore_eos": True, "stream": True, "response_format": None}
    async with client.stream("POST", CHAT, json=body, headers={"x-api-key": key}) as reply:
        id, status = reply.headers["x-request-id"], reply.status_code
        if status != 200:
            return id, {400: "malformed", 401: "unauthenticated"}.get(status, "bad"), None
        if leaves:
            return id, "cancelled", None
        text = (await reply.aread()).decode()
    if not body["stream"]:
        return id, "good", json.loads(text)["usage"]
    heard = judge.hear(text)
    return (id, "bad", None) if heard.error else (id, "good", heard.usage)


def stored(state):
    with ledger_in(state) as database, database.reading() as connection:
        rows = {r.id: r for r in requests.read(connection, requests.ended_in(0, math.inf))}
        found = totals.read(connection, totals.Scope(), 0, math.inf)
        return rows, found, coverage.gaps(connection, 0, math.inf)


def report(state):
    words = ["slo", "report", "--target", "0.95", "--json", "--state", state]
    return json.loads(subprocess.run([*BACKSTAY, *words], capture_output=True, check=True).stdout)


async def test_after_faults_and_a_killed_control_process_the_counts_are_the_callers(lab, tmp_path):
    sims = [await lab.sim(token_gap_s=0.002) for _ in range(3)]
    config = {
        "replicas": [sim.url for sim in sims],
        "tenants": TENANTS,
        "breaker": {"threshold": 99},
    }
    started, told = serve(config, state=tmp_path / "state"), []
    served = await asyncio.to_thread(started.__enter__)
    try:
        async with httpx.AsyncClient(base_url=served.url, timeout=60, trust_env=False) as client:
            for turn, (fault, options) in enumerate(FAULTS):
                for sim in sims[: turn + 1]:
                    sim.set_fault(fault, **{"rate": 0.6, **options})
                for first in range(turn * 100, turn * 100 + 100, 20):
                    told += await asyncio.gather(*(ask(client, first + n) for n in range(20)))
                served.child("control").kill()
        await asyncio.to_thread(wait_until, lambda: len(served.records()) >= len(told))
        (rows, found, gaps), said = (
            stored(served.state),
            await asyncio.to_thread(report, served.state),
        )
    finally:
        await asyncio.to_thread(started.__exit__, None, None, None)
    outcomes = Counter(outcome for _, outcome, _ in told)
    assert len(outcomes) == 5 and any(row.resumes for row in rows.values()) and not gaps
    assert {id: row.outcome for id, row in rows.items()} == {id: outcome for id, outcome, _ in told}
    assert (said["good"], said["bad"]) == (outcomes.pop("good"), outcomes.pop("bad"))
    assert {name: count for name, count in said["excluded"].items() if count} == outcomes
    for own, theirs in (("input_tokens", "prompt_tokens"), ("output_tokens", "completion_tokens")):
        counted = sum(getattr(total, own) for total in found if total.outcome == "good")
        assert counted == sum(usage[theirs] for _, _, usage in told if usage)


def test_after_kill_9_of_everything_only_the_last_moment_is_missing(engine, tmp_path):
    state, body, told = tmp_path / "state", chat_body("hi", model="m", stream=True), {}
    with serve(engine.config, state=state) as served, httpx.Client(trust_env=False) as client:
        # The journal is flushed on a timer, so wait for that, and then go on to the last moment.
        while len(served.records()) < 20:
            told[client.post(served.url + CHAT, json=body).headers["x-request-id"]] = time.time()
        children = served.child("gateway"), served.child("control")
        os.killpg(served.pid, signal.SIGKILL)
        for child in children:
            if not has_exited(child):
                child.kill()
        wait_until(lambda: all(map(has_exited, children)))
        written = {record.id for record in served.records()}
    assert set(stored(state)[0]) == written == set(list(told)[: len(written)])
    with serve(engine.config, state=state):
        (gap,) = wait_until(lambda: [g for g in stored(state)[2] if g.until_s < time.time() - 0.01])
        assert gap.cause == "down" and report(state)["incomplete"]


def test_a_damaged_ledger_stops_nothing_and_is_made_again_from_the_journal(engine, tmp_path):
    state = tmp_path / "state"
    state.mkdir()
    (state / "ledger.sqlite").write_bytes(b"not SQLite" * 1000)
    with serve(engine.config, state=state) as served:
        body = chat_body("hi", model="m", stream=True)
        assert httpx.post(served.url + CHAT, json=body, trust_env=False).status_code == 200
        wait_until(lambda: "move it away" in " ".join(served.status()["warnings"]))
        assert httpx.get(served.admin_url + "/api/slo", trust_env=False).status_code == 503
        (state / "ledger.sqlite").rename(tmp_path / "damaged")
        wait_until(lambda: httpx.get(served.admin_url + "/api/slo", trust_env=False).is_success)
        assert wait_until(lambda: report(state)["good"]) == 1


def test_after_a_clean_stop_the_ledger_is_whole_in_its_one_file(engine, tmp_path):
    state, copy = tmp_path / "state", tmp_path / "copy"
    with serve(engine.config, state=state) as served:
        body = chat_body("hi", model="m", stream=True)
        assert httpx.post(served.url + CHAT, json=body, trust_env=False).status_code == 200
    copy.mkdir()
    shutil.copy(state / "ledger.sqlite", copy)
    assert report(copy)["good"] == 1
