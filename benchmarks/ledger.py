"""Reports on a month of made-up requests: `python -m benchmarks.ledger`."""

import argparse
import compileall
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx

import backstay
from backstay.ledger import intake
from backstay.ledger.store import open_ledger
from backstay.records.request import AttemptRecord, Batch, RequestRecord
from backstay.records.verdict import Verdict
from backstay.storage.state import StateFolder
from tests.support.serve import BACKSTAY, serve

DAYS, TENANTS, MODELS, RUNS = 30, 20, 3, 5
BATCH_RECORDS = 5000
SLOS = [
    {"name": "completion", "target": 0.999},
    {"name": "first-token", "kind": "first_token", "threshold": "800ms", "target": 0.95},
    {"name": "token-gap", "kind": "token_gap", "threshold": "50ms", "target": 0.95},
]


def made_up(number, at_s):
    is_bad, output = random.random() < 0.0007, random.randrange(20, 600)
    first_s = random.lognormvariate(-1.2, 0.6)
    duration_s = first_s + output * random.lognormvariate(-3.6, 0.3)
    return RequestRecord(
        *(f"req_{number:024x}", at_s - duration_s, "chat", f"tenant-{random.randrange(TENANTS)}"),
        *(f"model-{random.randrange(MODELS)}", "default", True, 200),
        *(("bad", "upstream_failed") if is_bad else ("good", "")),
        *(0.0, first_s, duration_s, random.randrange(50, 4000), output),
        *([AttemptRecord("a", Verdict.OK)], []),
        is_counted=True,
        cached_tokens=0,
    )


def fill(state, count):
    """Returns the CPU time of the intake for each request, and their number."""
    database, cpu_s = open_ledger(StateFolder(state)), 0.0
    # It ends now, and begins a day before the window does.
    start_s, step_s = time.time() - (DAYS + 1) * 86400, DAYS * 86400 / count
    total = int(count * (DAYS + 1) / DAYS)
    for number, first in enumerate(range(0, total, BATCH_RECORDS)):
        last = min(first + BATCH_RECORDS, total)
        records = [made_up(n, start_s + n * step_s) for n in range(first, last)]
        times = start_s + first * step_s, start_s + last * step_s
        began_s = time.process_time()
        with database.writing() as connection:
            intake.take(connection, [Batch("made-up", number, first, *times, records)])
        cpu_s += time.process_time() - began_s
    database.close()
    return cpu_s / total, total


def timed(name, work):
    times = []
    for _ in range(RUNS):
        began_s = time.perf_counter()
        work()
        times.append(time.perf_counter() - began_s)
    print(f"| {name} | {median(times):.2f} s ({min(times):.2f} to {max(times):.2f}) |", flush=True)


def main(state, count):
    compileall.compile_dir(backstay.__path__[0], quiet=1)  # as an install does
    if not StateFolder(state).ledger.exists():
        cpu_s, total = fill(state, count)
        size = StateFolder(state).ledger.stat().st_size
        print(f"Intake: {cpu_s * 1e6:.0f} µs and {size / total:.0f} bytes for each request.\n")

    def command(*words):
        return subprocess.run(
            [*BACKSTAY, *words, "--state", state], check=True, capture_output=True
        )

    with serve(
        {"replicas": ["http://127.0.0.1:9"], "slos": SLOS}, state=state, ready=False
    ) as served:
        print("| Report | Time |\n|---|---|")
        url = f"{served.admin_url}/api/slo"
        timed("`GET /api/slo`, three objectives", lambda: httpx.get(url, trust_env=False).json()[2])
    report = "slo", "report", "--target", "0.999", "--json"
    timed("`slo report --target 0.999`, with its start-up", lambda: command(*report))
    timed("`slo report`, three objectives, with its start-up", lambda: command("slo", "report"))
    timed("`cost`, with its start-up", lambda: command("cost"))
    timed("`top`, with its start-up", lambda: command("top"))
    print(f"\nThe window held {json.loads(command(*report).stdout)['eligible']:,} requests.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000_000)
    parser.add_argument("--state", type=Path, help="keep the ledger here, and use it again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="backstay-ledger-") as scratch:
        (folder := arguments.state or Path(scratch)).mkdir(exist_ok=True)
        main(folder, arguments.requests)
