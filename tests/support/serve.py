"""Runs a real `backstay serve`, on free ports, for the length of a `with` block."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from backstay.storage.journal_reader import JournalReader
from backstay.storage.state import StateFolder

BACKSTAY = [sys.executable, "-m", "backstay"]
PATIENCE_S = 60


def wait_until(condition, what="the condition"):
    """Poll until `condition()` is true, and return what it gave."""
    deadline_s = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def has_exited(process):
    """For a psutil process. An orphan stays a zombie where nothing reaps it, as in a container."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Served:
    process: subprocess.Popen
    url: str
    admin_url: str
    state: Path
    log_path: Path

    @property
    def pid(self):
        return self.process.pid

    @property
    def gateway_pid(self):
        return self.child("gateway").pid

    @property
    def control_pid(self):
        return self.child("control").pid

    @property
    def log(self):
        return self.log_path.read_text()

    def child(self, role):
        """The psutil process of "gateway" or "control". Waits for it during a restart."""

        def find():
            for child in psutil.Process(self.pid).children():
                with contextlib.suppress(psutil.Error):
                    if role in child.cmdline():
                        return child
            return None

        return wait_until(find, f"the {role} process")

    def status(self):
        return self._admin("/api/status").json()

    def metrics(self):
        return self._admin("/metrics").text

    def records(self):
        """Everything in the journal so far."""
        with contextlib.closing(JournalReader(StateFolder(self.state).journal)) as reader:
            return [record for batch in iter(reader.read, []) for record in batch]

    def _admin(self, path):
        reply = httpx.get(self.admin_url + path, timeout=PATIENCE_S, trust_env=False)
        return reply.raise_for_status()


@contextlib.contextmanager
def serve(config, *, state=None, ready=True, env=None):
    """`config` is a dict or a file. With `ready`, waits until every replica has been polled and
    one can serve; without, only until the gateway listens."""
    with tempfile.TemporaryDirectory(prefix="backstay-test-") as scratch:
        if isinstance(config, dict):
            path = Path(scratch, "backstay.yaml")
            path.write_text(json.dumps(config, default=str))
            config = path
        state = Path(state or Path(scratch, "state"))
        log_path, out_path = Path(scratch, "log"), Path(scratch, "out")
        flags = ["--config", config, "--state", state, "--listen", "0", "--admin", "0"]
        with log_path.open("w") as log, out_path.open("w") as out:
            process = subprocess.Popen(
                [*BACKSTAY, "serve", *flags],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                env=env,
                start_new_session=True,
            )

        def announced():
            assert process.poll() is None, f"serve exited:\n{log_path.read_text()}"
            return out_path.read_text().count("\n") >= 2

        try:
            wait_until(announced, "serve's addresses")
            urls = dict(line.split() for line in out_path.read_text().splitlines())
            served = Served(process, urls["gateway"], urls["admin"], state, log_path)
            if ready:
                wait_until(lambda: _is_settled(served.status()), "a ready replica")
            yield served
        finally:
            _stop(process)
            sys.stderr.write(log_path.read_text())  # pytest shows it if the test fails


def _is_settled(status):
    return status["ready"] and all(r["state"] != "unknown" for r in status["gateway"]["replicas"])


def _stop(process):
    for end in (process.terminate, process.terminate, process.kill):
        end()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
            return
