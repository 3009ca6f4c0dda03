import contextlib
import dataclasses
import inspect
import signal
import subprocess
import sys

import httpx
import pytest

from backstay.cli.sim import sim
from backstay.sim.settings import SimSettings
from tests.sim.calls import ASK, CHAT, events_of, finishes_of

COMMAND = [sys.executable, "-m", "backstay", "sim", "--listen", "127.0.0.1:0"]


@contextlib.contextmanager
def started(*flags):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *flags], **pipes) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=30) as http:
                yield process, http
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_aborts_the_open_answer_and_exits_cleanly(number):
    body = {"messages": ASK, "stream": True, "ignore_eos": True}
    with started() as (process, http), http.stream("POST", CHAT, json=body) as stream:
        process.send_signal(number)
        stream.read()
        assert finishes_of(events_of(stream)) == ["abort"]
        assert (process.wait(30), process.stderr.read()) == (0, "")


def test_it_starts_with_a_fault_and_exits_on_a_crash():
    with started("--fault", "error", "--fault-option", "status=502") as (process, http):
        assert http.post(CHAT, json={"messages": ASK}).status_code == 502
        http.post("/sim/fault", json={"fault": "crash"})
        with pytest.raises(httpx.TransportError):
            http.post(CHAT, json={"messages": ASK})
        assert process.wait(30) == 1


@pytest.mark.parametrize(
    "flags", [["--fault", "melt"], ["--listen", "nowhere"], ["--ssl-certfile", "absent.pem"]]
)
def test_bad_usage_is_one_line(flags):
    result = subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=60)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_every_setting_has_a_flag_with_the_same_default():
    flags = {name: flag.default for name, flag in inspect.signature(sim).parameters.items()}
    settings = dataclasses.asdict(SimSettings())
    assert (settings.pop("adapters"), flags["adapter"]) == ((), None)
    assert settings.items() <= flags.items()
