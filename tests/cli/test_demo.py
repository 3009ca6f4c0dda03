import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from backstay.config.values import Address
from backstay.records.problem import Problem
from backstay.runtime import demo as running
from tests.support.llamacpp import server_and_model
from tests.support.serve import BACKSTAY, has_exited, wait_until


@contextlib.contextmanager
def demo(tmp_path, *flags):
    with subprocess.Popen(
        [*BACKSTAY, "demo", "--listen", "0", "--admin", "0", *flags],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def curl(line):
    _, url, _, header, _, body = shlex.split(line)
    return httpx.post(url, headers=[header.split(": ")], content=body, timeout=60, trust_env=False)


def test_only_the_misbehaving_callers_are_refused_and_ctrl_c_leaves_nothing(tmp_path):
    with demo(tmp_path, "--json") as process:
        start = json.loads(process.stdout.readline())
        family = psutil.Process(process.pid).children(recursive=True)

        def status():
            return httpx.get(f"{start['admin']}/api/status", timeout=60, trust_env=False).json()

        def everyone_was_heard():
            totals = status()["totals"]
            refusals = {"input_too_long", "user_concurrency"}
            return (
                totals and refusals <= totals["by_reason"].keys() and "good" in totals["by_outcome"]
            )

        wait_until(everyone_was_heard)
        engines = {replica["engine"] for replica in status()["gateway"]["replicas"]}
        reply = curl(start["curl"])
        page, _, token = start["console"].partition("#token=")
        bearer = {"authorization": f"Bearer {token}"}
        assert httpx.get(f"{page}api/access", headers=bearer, trust_env=False).json()["may_change"]
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (0, "")
    assert start["simulated"]
    assert engines == {"vllm", "sglang", "llamacpp"}
    assert reply.json()["choices"][0]["message"]["content"]
    got = {result["caller"]: result for result in json.loads(out)["callers"]}
    assert got["ordinary users"]["answered"]
    assert got["ordinary users"]["errors"] == {}
    assert got["oversized prompt"]["errors"].keys() == {"413 input_too_long"}
    assert got["greedy user"]["errors"].keys() == {"429 user_concurrency"}
    wait_until(lambda: all(map(has_exited, family)))
    assert not list(tmp_path.iterdir())


def test_a_killed_demo_leaves_nothing(tmp_path):
    with demo(tmp_path, "--json") as process:
        assert process.stdout.readline()
        family = psutil.Process(process.pid).children(recursive=True)
        assert list(tmp_path.iterdir())
    wait_until(lambda: all(map(has_exited, family)))
    assert not list(tmp_path.iterdir())


def test_a_timed_demo_says_that_it_is_simulated_and_ends_by_itself(tmp_path):
    with demo(tmp_path, "--duration", "500ms") as process:
        out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (0, "")
    assert "simulated" in out.splitlines()[0]
    assert "ordinary users" in out
    assert sum(line.startswith("curl ") and line.endswith("}'") for line in out.splitlines()) == 1


def test_a_taken_port_is_replaced_only_if_it_was_the_default():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address(*taken.getsockname())
        with running.listen_or_move(address, "--listen", chosen=False) as sock:
            assert sock.getsockname()[1] != address.port
        with pytest.raises(Problem, match="in use"):
            running.listen_or_move(address, "--listen", chosen=True)


@pytest.mark.real
def test_the_real_demo_answers_its_curl_line_and_its_servers_die_with_it(tmp_path):
    server_and_model()
    with demo(tmp_path, "--json", "--engine", "llamacpp") as process:
        start = json.loads(process.stdout.readline())
        family = psutil.Process(process.pid).children(recursive=True)
        reply = curl(start["curl"])
    assert not start["simulated"]
    assert reply.json()["choices"][0]["message"]["content"]
    assert reply.headers["x-backstay-replica"].startswith("llama-")
    wait_until(lambda: all(map(has_exited, family)))
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_the_timeline_tells_of_a_resumed_answer_and_a_lost_zone_within_a_minute(tmp_path):
    with demo(tmp_path, "--json") as process:
        url = json.loads(process.stdout.readline())["admin"] + "/api/timeline"

        def is_told():
            events = httpx.get(url, timeout=60, trust_env=False).json()
            is_lost = any(e["kind"] == "outage" and "zone" in e["text"] for e in events)
            return is_lost and any(e["request_id"] for e in events)

        wait_until(is_told)
