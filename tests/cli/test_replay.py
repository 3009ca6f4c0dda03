import asyncio
import json
import signal
import sys
from asyncio.subprocess import PIPE
from functools import partial
from pathlib import Path

import pytest

from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings

TRACE = Path(__file__).parents[2] / "examples/trace.csv"


@pytest.fixture
async def server():
    async with SimServer(SimSettings(token_gap_s=0.001)) as server:
        yield server


async def start(server, *flags):
    command = [sys.executable, "-m", "backstay", "replay", TRACE, "--url", server.url, *flags]
    # A suite that runs as a background job ignores SIGINT, and so would its children.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE, preexec_fn=heed)


async def finish(process):
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


async def test_a_trace_is_sent_within_its_caps_and_reported(server):
    flags = ["--speed", "100", "--limit", "6", "--max-output-tokens", "2", "--json"]
    status, out, err = await finish(await start(server, *flags))
    report = json.loads(out)
    assert (status, err) == (0, "")
    assert (report["completed"], report["output_tokens"], report["trace"]["requests"]) == (6, 12, 6)


async def test_a_dry_run_sends_nothing(server):
    status, out, _ = await finish(await start(server, "--dry-run"))
    assert (status, server.stats().requests) == (0, 0)
    assert "24 requests" in out


async def test_a_run_in_which_nothing_completes_fails(server):
    server.set_fault("error", status=503)
    status, out, _ = await finish(await start(server, "--limit", "1"))
    assert status == 1
    assert "1 (503: 1)" in out


async def test_ctrl_c_prints_the_report_so_far(server):
    server.set_fault("livelock")
    process = await start(server, "--max-in-flight", "1", "--json")
    async with asyncio.timeout(60):
        while not server.stats().requests:
            await asyncio.sleep(0.01)
    process.send_signal(signal.SIGINT)
    status, out, err = await finish(process)
    report = json.loads(out)
    assert (status, err) == (130, "")
    assert (report["sent"], report["cancelled"], report["interrupted"]) == (1, 1, True)


@pytest.mark.parametrize("flags", [("--speed", "nan"), ("--duration", "soon"), ("--api-key", "é")])
async def test_a_bad_option_is_named(server, flags):
    status, _, err = await finish(await start(server, *flags))
    assert status == 2
    assert err.startswith(f"backstay: {flags[0]}: ")
