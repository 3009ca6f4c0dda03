import asyncio
import json
import re
import shlex
from pathlib import Path

import pytest
from pytest import approx
from typer.testing import CliRunner

from backstay.cli.main import app
from backstay.records.problem import Problem
from tests.planning.samples import replica
from tests.support.serve import serve

ROOT = Path(__file__).parents[2]
TIERS = "tiers --config examples/tiers.yaml"
DOCUMENTED = re.findall(
    r"```\nbackstay plan ([^`]+)```\n(?:```\n([^`]+)```)?", (ROOT / "docs/planning.md").read_text()
)


@pytest.fixture(autouse=True)
def _in_the_repository(monkeypatch):
    monkeypatch.chdir(ROOT)


def plan(line, given=None):
    words = ["plan", *shlex.split(line.replace("\\\n", ""))]
    return CliRunner().invoke(app, words, input=given, catch_exceptions=False)


@pytest.mark.parametrize(("line", "shown"), DOCUMENTED, ids=range(len(DOCUMENTED)))
def test_the_manuals_examples_print_what_it_shows(line, shown):
    printed = plan(line).stdout
    assert printed == shown if shown else printed


@pytest.mark.parametrize(
    ("flags", "status", "zone"),
    [
        ("--load 4000", 0, True),
        ("--load 4001", 1, False),
        ("--load 4001 --target 99%", 0, False),
        ("--load 4000 --target 0.9999", 1, True),
        ("--load 4000 --failure region:100d:1d", 1, True),
    ],
)
def test_tiers_exits_1_if_the_objective_promises_too_much(flags, status, zone):
    done = plan(f"{TIERS} {flags} --json")
    assert done.exit_code == status
    assert json.loads(done.stdout)["survives"] == {"node": True, "zone": zone, "region": False}


def test_names_stay_text():
    config = json.dumps({"replicas": [replica("[red]/:smile:/n", url="http://127.0.0.1:8001")]})
    done = plan("tiers --config - --load 1", config)
    assert (done.exit_code, "[red]/:smile:/n" in done.stdout) == (0, True)


def test_checkpoint_has_the_keys_that_scripts_read():
    found = json.loads(plan("checkpoint --gpus 1000 --gpu-mtbf 3000h --stall 60s --json").stdout)
    assert (found["mtbf_s"], round(found["interval_s"])) == (10_800, 1099)
    assert found["lost_fraction"] == approx(0.102, abs=0.0005)


def test_capacity_takes_a_yearly_rate():
    found = json.loads(plan("capacity --gpus 10000 --annual-failure-rate 2% --json").stdout)
    assert (found["mtbf_s"], found["spares"]) == (approx(43.8 * 3600), 3)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (TIERS, "give --load"),
        (f"{TIERS} --load 1 --failure rack:1d:1h", "KIND:MTBF:REPAIR"),
        (f"{TIERS} --load 1 --target 100%", "--target"),
        (f"{TIERS} --load 1 --trace-nodes 4", "--fault-trace"),
        ("capacity", "nothing to plan"),
        ("capacity --trace examples/trace.csv", "--first-token"),
        ("checkpoint --gpus 8 --stall 1s", "--gpu-mtbf"),
        ("checkpoint --mtbf 3h --stall soon", "--stall"),
    ],
)
def test_bad_usage_names_its_mend(line, words):
    with pytest.raises(Problem, match=words):
        plan(line)


async def test_a_running_fleet_is_asked_and_simulated(lab):
    replicas = [replica(path, url=(await lab.sim()).url) for path in ("eu/a/1", "eu/b/2")]

    def ask():
        with serve({"replicas": replicas}) as served:
            line = f"tiers --state {served.state}"
            assert "load unknown" in plan(line).stdout
            assert plan(f"{line} --target 99%").exit_code == 1
            with pytest.raises(Problem, match="use one of: sim"):
                plan(f"{line} --load other=1")
            return json.loads(plan(f"{line} --load 100 --failure zone:90d:10d --json").stdout)

    found = await asyncio.to_thread(ask)
    (model,) = found["models"]
    assert (found["tier"], model["name"]) == ("zone", "sim")
    assert model["availability"]["availability"] == approx(0.99, abs=0.001)
