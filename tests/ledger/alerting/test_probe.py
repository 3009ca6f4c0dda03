import asyncio
import json

import pytest
from typer.testing import CliRunner

from backstay.cli.main import app
from backstay.config.alerts import Alerts
from backstay.ledger.alerting.probe import Target, probe, watch
from backstay.records.problem import Problem
from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings
from tests.support.gateway import until
from tests.support.receiver import webhook


@pytest.fixture
async def sim():
    async with SimServer(SimSettings(api_key="k")) as server:
        yield server


async def command(*arguments, key=""):
    return await asyncio.to_thread(
        CliRunner().invoke, app, ["probe", *arguments], env={"BACKSTAY_PROBE_KEY": key}
    )


@pytest.mark.parametrize("flag", ["--chat", "--no-chat"])
async def test_a_completion_exits_0_and_a_refusal_exits_1(sim, flag):
    done = await command(sim.url + "/v1", flag, "--json", key="k")
    assert done.exit_code == 0 and json.loads(done.stdout)["model"] == "sim"
    done = await command(sim.url, flag)
    assert done.exit_code == 1 and "401" in done.stdout and "BACKSTAY_PROBE_KEY" in done.stdout


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b'\r\n{"choices": [{"finish_reason": "stop", "message": {"content": ""}}]}', "empty"),
        (b'\r\n{"choices": [{"message": {"content": "1"}}]}', "unfinished"),
        (b"\r\n<html>", "not an OpenAI"),
        (b"x-backstay-fallback: message\r\n\r\n{}", "fallback"),
        (b"x-backstay-cache: semantic\r\n\r\n{}", "cache"),
    ],
)
async def test_a_200_that_is_not_the_models_answer_fails(reply, error):
    async def answer(reader, writer):
        await reader.readuntil(b"}]}")
        writer.write(b"HTTP/1.0 200 OK\r\n" + reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        assert error in (await probe(Target(url, "m"))).error


@pytest.mark.parametrize(
    ("flags", "mend"),
    [(["--every", "soon"], "duration"), (["--config", "x.yaml"], "add --every")],
)
async def test_bad_flags_are_refused(sim, flags, mend):
    error = (await command(sim.url, *flags)).exception
    assert isinstance(error, Problem) and mend in str(error)


async def test_a_repeating_probe_alerts_once_across_its_own_restart_and_resolves(sim, tmp_path):
    path, results = tmp_path / "probe.json", []
    with webhook() as hook:

        async def run(key, condition):
            results.clear()
            config = Alerts(receivers={"hook": {"url": hook.url}})
            options = {"every_s": 0.01, "failures": 3, "path": path, "show": results.append}
            task = asyncio.create_task(watch(Target(sim.url, key=key), config, **options))
            await until(condition)
            task.cancel()

        await run("wrong", lambda: path.exists() and '"settled":"firing"' in path.read_text())
        assert len(results) >= 3
        await run("wrong", lambda: len(results) > 4)
        await run("k", lambda: len(hook.taken) > 1)
    assert hook.told("BackstayProbeFailed") == ["firing", "resolved"]
