"""Real Prometheus, promtool and Alertmanager, for tests marked `real`."""

import contextlib
import json
import shutil
import subprocess

import httpx

from backstay.records.problem import Problem
from tests.support.llamacpp import free_port, needing_real
from tests.support.serve import wait_until


def find(*names):
    with needing_real():
        if found := next(filter(None, map(shutil.which, names)), None):
            return found
        raise Problem(f"{names[0]} is not on PATH; run `make prometheus`")


def promtool(*arguments, stdin=""):
    command = [find("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def get(url, **query):
    return httpx.get(url, params=query, trust_env=False).raise_for_status().json()


def alertmanager(folder, webhook_url):
    """It tells the webhook at once of every alert and resolution."""
    route = {"receiver": "all", "group_by": ["..."], "group_wait": "0s", "group_interval": "200ms"}
    receiver = {"name": "all", "webhook_configs": [{"url": webhook_url, "send_resolved": True}]}
    flags = [f"--storage.path={folder / 'alertmanager'}", "--cluster.listen-address="]
    program = find("alertmanager", "prometheus-alertmanager")
    config = {"route": route, "receivers": [receiver]}
    return _running(program, folder / "alertmanager.yml", config, flags)


def prometheus(folder, target, rules):
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "250ms"},
        "rule_files": [str(rules)],
        "scrape_configs": [{"job_name": "backstay", "static_configs": [{"targets": [target]}]}],
    }
    flags = [f"--storage.tsdb.path={folder / 'prometheus'}"]
    return _running(find("prometheus"), folder / "prometheus.yml", config, flags)


@contextlib.contextmanager
def _running(program, path, config, flags):
    path.write_text(json.dumps(config))
    address, log_path = f"127.0.0.1:{free_port()}", path.with_suffix(".log")
    command = [program, f"--config.file={path}", f"--web.listen-address={address}", *flags]
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def is_ready():
        assert process.poll() is None, log_path.read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/-/ready", trust_env=False).is_success

    try:
        wait_until(is_ready, program)
        yield f"http://{address}"
    finally:
        process.kill()
        process.wait()
