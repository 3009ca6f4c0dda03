"""A real llama.cpp server for tests marked `real`."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx
import pytest

from backstay.records.problem import Problem
from backstay.runtime.gguf_model import small_model
from backstay.runtime.llamacpp import command, find_server

START_WAIT_S = 60


class LlamaServer(NamedTuple):
    url: str
    process: subprocess.Popen


@contextmanager
def needing_real():
    """A Problem inside skips the test, or fails it where real components are required."""
    try:
        yield
    except Problem as problem:
        give_up = pytest.fail if os.environ.get("BACKSTAY_REQUIRE_REAL") else pytest.skip
        give_up(str(problem))


def server_and_model():
    with needing_real():
        return find_server(), small_model(lambda step: None)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def llama_server(*extra_args, port=None):
    """Serves `smol` in two slots of 2,048 tokens. A flag in `extra_args` overrides those."""
    server, model = server_and_model()
    port = port or free_port()
    with running([*command(server, model, port=port), *map(str, extra_args)], port) as started:
        yield started


@contextmanager
def running(arguments, port):
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            if not _becomes_ready(url, process):
                log.seek(0)
                said = log.read()[-2000:].decode(errors="replace")
                pytest.fail(f"llama-server did not become ready:\n{said}")
            yield LlamaServer(url, process)
        finally:
            process.terminate()  # not a kill, so that a router stops its children
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()


def _becomes_ready(url, process):
    deadline = time.monotonic() + START_WAIT_S
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{url}/health").status_code == 200:
                    return True
            time.sleep(0.05)
    return False
