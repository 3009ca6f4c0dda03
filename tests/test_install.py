"""Backstay as a user gets it: installed outside the checkout, with only what it declares."""

import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.serve import wait_until

ROOT = Path(__file__).parents[1]

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_serve_and_demo_work_from_an_install(source, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    run(sys.executable, "-m", "venv", "venv")
    pip, backstay = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/backstay"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT)
    run(pip, "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))

    tally = json.loads(run(backstay, "demo", "--duration", "5", "--json").splitlines()[-1])
    assert tally["callers"][0]["answered"] > 0

    def start(*arguments):
        return subprocess.Popen(
            [backstay, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, text=True
        )

    def url_of(process):
        return next(word for word in process.stdout.readline().split() if word.startswith("http"))

    sim = start("sim", "--listen", "127.0.0.1:0")
    served = start("serve", "--replica", url_of(sim), "--listen", "0", "--admin", "0")
    with sim, served:
        try:
            url = url_of(served)
            wait_until(lambda: httpx.get(f"{url}/readyz").is_success)
            assert httpx.post(f"{url}/v1/completions", json={"prompt": "Hi"}).json()["choices"]
        finally:
            served.terminate()
            sim.terminate()
    assert served.returncode == 0
