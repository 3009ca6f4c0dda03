import json
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest
from rich.console import Console

from backstay.cli.status import show
from backstay.console.report import StatusReport, Totals
from backstay.records.problem import Problem
from backstay.records.status import Outage
from backstay.runtime.admin_client import NoAnswer, fetch_status
from tests.console.samples import gateway_status, replica_status
from tests.support.serve import BACKSTAY, serve


def report(**changes):
    fields = {
        "version": "1.2.3",
        "started_s": 0,
        "ready": True,
        "reason": "",
        "gateway": gateway_status(),
        "totals": Totals(1234, {"good": 1200, "bad": 34}, {"timeout": 34}, {"acme": 1234}, 5, 6),
        "warnings": [],
    }
    return StatusReport(**fields | changes)


def shown(report):
    console = Console(width=80, force_terminal=False)
    with console.capture() as captured:
        show(console, report)
    return captured.get()


def status(*flags):
    return subprocess.run([*BACKSTAY, "status", *flags], capture_output=True, text=True)


@pytest.fixture
def unheard():
    """An address that is ours, and where nothing listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


def test_the_tables_keep_every_number_at_80_columns():
    busy = replica_status(
        "a-long-host-name.in-some-zone.example:8000",
        state="down",
        reason="connection refused",
        breaker="open",
        tokens_in_flight=1_234_567,
        max_batch_tokens=2_000_000,
    )
    text = shown(report(gateway=gateway_status(replicas=[busy]), warnings=["mind this"]))
    assert max(map(len, text.splitlines())) <= 80
    for part in ("1,234,567/2,000,000", "2/8", "connection refused", "1,200", "warning: mind this"):
        assert part in text
    assert "…" not in text


def test_an_engines_words_are_neither_markup_nor_controls():
    replica = replica_status("[bold]a1", state="down", reason="[/x] \x1b[2J\nready")
    text = shown(report(gateway=gateway_status(replicas=[replica])))
    assert r"[bold]a1 is down: [/x] \x1b[2J\nready" in text


def test_a_silent_gateway_shows_no_replica():
    text = shown(report(ready=False, reason="it does not answer", gateway=None, totals=None))
    assert "NOT READY: it does not answer" in text
    assert "Replica" not in text


def test_nothing_listening_is_one_line_and_a_failed_check(unheard):
    done = status("--admin", unheard)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert f"nothing listens on {unheard}" in done.stderr


def test_a_gateway_with_no_replica_up_is_found_by_its_folder_and_fails_the_check(unheard):
    with serve({"replicas": [{"url": f"http://{unheard}", "name": "a1"}]}, ready=False) as served:
        done = status("--state", served.state, "--json")
        with pytest.raises(NoAnswer, match="not the gateway's"):
            fetch_status(served.url, served.state)
    assert done.returncode == 1
    assert json.loads(done.stdout)["reason"] == "no replica can serve"
    assert json.loads(done.stdout)["gateway"]["replicas"][0]["name"] == "a1"


def test_the_token_comes_from_the_environment_or_else_the_state_folder(tmp_path, monkeypatch):
    class Guarded(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["authorization"] == "Bearer right" else 401)
            self.end_headers()
            self.wfile.write(msgspec.json.encode(report()))

    monkeypatch.delenv("BACKSTAY_ADMIN_TOKEN", raising=False)
    with HTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        try:
            with pytest.raises(Problem, match="BACKSTAY_ADMIN_TOKEN"):
                fetch_status(address, tmp_path)
            (tmp_path / "admin-token").write_text("right\n")
            assert fetch_status(address, tmp_path) == report()
            (tmp_path / "admin-token").write_text("stale\n")
            monkeypatch.setenv("BACKSTAY_ADMIN_TOKEN", "right")
            assert fetch_status(address, tmp_path) == report()
        finally:
            server.shutdown()


def test_an_outage_is_one_line_in_place_of_its_replicas_own():
    replicas = [replica_status(name, state="down", reason="refused") for name in "abc"]
    outage = Outage("zone", "eu/[red]x", 0, "refused", ["a", "b"])
    text = shown(report(gateway=gateway_status(replicas=replicas, outages=[outage])))
    assert "zone eu/[red]x is lost, with its 2 replica(s)" in text
    assert (text.count("is down"), "c is down" in text) == (1, True)
