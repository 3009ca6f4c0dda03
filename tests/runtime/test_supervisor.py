import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from backstay.runtime.keeper import MAX_BACKOFF_S, STEADY_S, next_backoff_s
from backstay.storage.journal_reader import JournalReader
from tests.support.serve import BACKSTAY, has_exited, serve, wait_until


@contextlib.contextmanager
def stream(served, prompt="hold"):
    """Yields the rest of a stream's lines, once its first event has come."""
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": prompt}]}
    url = f"{served.url}/v1/chat/completions"
    with httpx.stream("POST", url, json=body, timeout=60, trust_env=False) as reply:
        assert reply.status_code == 200, reply.read()
        lines = reply.iter_lines()
        assert "Hello" in next(lines)
        yield lines


def ask(served):
    with stream(served, "hi") as rest:
        assert '"stop"' in "".join(rest)


def counted(served):
    return (served.status()["totals"] or {}).get("requests")


def refuses_connections(url):
    try:
        socket.create_connection(("127.0.0.1", httpx.URL(url).port)).close()
    except (ConnectionRefusedError, ConnectionResetError):
        return True
    return False


def outcomes(state):
    return [record.outcome for record in JournalReader(state / "journal").read()]


def test_a_killed_gateway_returns_and_no_caller_is_refused_meanwhile(engine):
    with serve(engine.config) as served:
        ask(served)
        wait_until(lambda: counted(served) == 1)
        first, control_pid = served.child("gateway"), served.control_pid
        first.kill()
        wait_until(lambda: has_exited(first))
        ask(served)
        wait_until(lambda: counted(served) == 2)
        assert served.status()["gateway"]["pid"] == served.gateway_pid != first.pid
        assert served.control_pid == control_pid
        assert "gateway process was killed by signal 9" in served.log


def test_a_killed_control_process_costs_callers_nothing_and_loses_no_count(engine):
    with serve(engine.config) as served:
        ask(served)
        wait_until(lambda: counted(served) == 1)
        with stream(served) as rest:
            control = served.child("control")
            control.kill()
            wait_until(lambda: has_exited(control))
            ask(served)
            engine.gate.set()
            assert '"stop"' in "".join(rest)
        wait_until(lambda: counted(served) == 3)
        assert 'backstay_attempts_total{replica="a1",verdict="ok"} 3.0' in served.metrics()


def test_the_children_of_a_killed_supervisor_end_their_streams_and_exit(engine):
    with serve(engine.config) as served, stream(served) as rest:
        family = psutil.Process(served.pid).children(recursive=True)
        served.process.kill()
        assert '"error"' in "".join(rest)
        wait_until(lambda: all(map(has_exited, family)))
        assert refuses_connections(served.url)
        assert refuses_connections(served.admin_url)


def test_a_stop_signalled_to_every_process_lets_a_stream_finish_and_records_it(engine):
    with serve(engine.config) as served, stream(served) as rest:
        family = psutil.Process(served.pid).children()
        served.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reloaded: no key has changed" in served.log)
        os.killpg(served.pid, signal.SIGINT)
        for child in family:
            child.terminate()
        wait_until(lambda: refuses_connections(served.url))
        assert served.status()["reason"] == "the gateway is stopping"
        engine.gate.set()
        assert '"stop"' in "".join(rest)
        assert served.process.wait(60) == 0
        assert all(map(has_exited, family))
        assert outcomes(served.state) == ["good"]
        assert "ERROR" not in served.log
        assert "Traceback" not in served.log


@pytest.mark.parametrize(("grace", "signals"), [("1h", 2), ("100ms", 1)])
def test_a_second_signal_or_the_end_of_grace_ends_a_stream_with_an_error(engine, grace, signals):
    with serve(engine.config | {"shutdown_grace": grace}) as served, stream(served) as rest:
        for _ in range(signals):
            served.process.terminate()
            wait_until(lambda: refuses_connections(served.url))
        assert '"error"' in "".join(rest)
        assert served.process.wait(60) == 0
        assert len(outcomes(served.state)) == 1


def test_serving_goes_on_without_a_journal_and_counts_what_it_lost(engine):
    with serve(engine.config) as served:
        journal = served.state / "journal"
        ask(served)
        wait_until(lambda: counted(served) == 1)
        shutil.rmtree(journal)
        journal.touch()  # unlike a mode, this stops root too
        ask(served)
        wait_until(lambda: "cannot write the journal" in str(served.status()["warnings"]))
        assert served.status()["gateway"]["records_lost"] == 1
        journal.unlink()
        ask(served)
        wait_until(lambda: counted(served) == 2)


def test_a_frozen_process_is_never_shown_as_healthy_nor_waited_for(engine):
    with serve(engine.config) as served:
        gateway, control = served.child("gateway"), served.child("control")
        control.suspend()
        try:
            ask(served)
        finally:
            control.resume()
        gateway.suspend()
        try:
            wait_until(lambda: gateway.status() == psutil.STATUS_STOPPED)
            status = served.status()
        finally:
            gateway.resume()
        assert (status["ready"], status["gateway"]) == (False, None)
        wait_until(lambda: served.status()["ready"])


def test_a_state_folder_serves_one_at_a_time_and_each_counts_from_its_start(engine, tmp_path):
    state = tmp_path / ("longer-than-any-socket-path-" * 5)
    with serve(engine.config, state=state) as served:
        ask(served)
        flags = ["--replica", served.url, "--listen", "0", "--admin", "0", "--state", state]
        second = subprocess.run([*BACKSTAY, "serve", *flags], capture_output=True, text=True)
        assert second.returncode == 2
        assert re.fullmatch(rf"backstay: another .*pid {served.pid}.*--state\n", second.stderr)
        token = (state / "admin-token").read_text().strip()
        for child in psutil.Process(served.pid).children():
            assert token not in str([child.cmdline(), child.environ()])
    with serve(engine.config, state=state) as served:
        assert counted(served) == 0
    assert outcomes(state) == ["good"]


def test_the_wait_before_a_restart_grows_to_a_bound_and_resets_after_a_steady_run():
    waits = [0.0]
    for _ in range(10):
        waits.append(next_backoff_s(waits[-1], lived_s=0.5))
    assert waits[1:4] == [0.1, 0.2, 0.4]
    assert waits[-1] == MAX_BACKOFF_S
    assert next_backoff_s(MAX_BACKOFF_S, lived_s=STEADY_S) == 0.1


def test_the_gateway_process_imports_nothing_heavy():
    code = "import sys; from backstay.runtime import child, gateway_process; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"fastapi", "typer", "rich", "httpx", "ruamel", "prometheus_client"}
