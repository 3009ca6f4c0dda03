"""Answers lost when simulated replicas break: `python -m benchmarks.faults`."""

import argparse
import asyncio
import itertools
import json
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress

import httpx
import uvloop

from backstay.sim.settings import SimSettings
from benchmarks.cost import gateways, startup
from tests.support import judge
from tests.support.llamacpp import free_port
from tests.support.serve import BACKSTAY, serve

SETTINGS = SimSettings(reasoning_tokens=24)
CALLERS = 24
FAULT_AT_S, LOAD_S, PATIENCE_S = 3, 8, 10
# Three quarters are plain text.
MIX = ("text", "text", "text", "tool call", "text", "text", "text", "JSON")
MIX += ("text", "text", "text", "reasoning")
UNSTREAMED_EVERY = 5
ZONES = ("east", "west")
GATEWAYS = ("backstay", "backstay-holding", "smg", "vllm-router")


class Engine:
    def __init__(self):
        self.url = f"http://127.0.0.1:{free_port()}"
        self.start()

    def start(self):
        flags = ["--listen", self.url.removeprefix("http://")]
        flags += ["--reasoning-tokens", str(SETTINGS.reasoning_tokens)]
        self.process = subprocess.Popen([*BACKSTAY, "sim", *flags], stdout=subprocess.PIPE)

    async def listening(self):
        await asyncio.to_thread(self.process.stdout.readline)

    def end(self):
        with self.process:
            self.process.kill()


def signalled(number):
    async def strike(engines, client):
        for engine in engines[:1] if len(engines) == 3 else engines[:: len(ZONES)]:
            engine.process.send_signal(number)

    return strike


def switched(fault):
    async def strike(engines, client):
        options = {} if fault in ("livelock", "slow") else {"after_tokens": 20}
        await client.post(f"{engines[0].url}/sim/fault", json={"fault": fault, **options})

    return strike


async def rolling_restart(engines, client):
    for engine in engines:
        engine.process.terminate()
        await asyncio.to_thread(engine.process.communicate)
        engine.start()
        await engine.listening()
        await asyncio.sleep(1.2)


FAULTS = {
    "kill -9": signalled(signal.SIGKILL),
    "SIGSTOP": signalled(signal.SIGSTOP),
    "livelock": switched("livelock"),
    "clean cut": switched("cut"),
    "abort": switched("abort"),
    "ten times slower": switched("slow"),
    "rolling restart": rolling_restart,
    "a zone dies": signalled(signal.SIGKILL),
    "a zone goes dark": signalled(signal.SIGSTOP),
}


@asynccontextmanager
async def gateway(name, urls):
    if not gateways.is_backstay(name):
        async with startup.started(name, gateways.program(name), urls, None) as target:
            yield f"http://127.0.0.1:{target.port}"
        return
    tenant = {"keys": ["k" * 32], "hold": "unsafe" if name.endswith("holding") else "tool_calls"}
    replicas = [{"url": url} for url in urls]
    if len(urls) > 3:
        replicas = [own | {"zone": zone} for own, zone in zip(replicas, itertools.cycle(ZONES))]
    config = {"replicas": replicas, "tenants": {"t": tenant}, "failover": {"stall_timeout": 2}}
    with serve(config) as served:
        yield served.url


async def keep_asking(client, url, numbers, answers, delay_s):
    end_s = time.monotonic() + LOAD_S
    await asyncio.sleep(delay_s)
    while (began_s := time.monotonic()) < end_s:
        number, text = next(numbers), ""
        kind = MIX[number % len(MIX)]
        body = judge.request(kind, f"Question {number}", stream=number % UNSTREAMED_EVERY > 0)
        with suppress(httpx.HTTPError, TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                text = (await client.post(f"{url}/v1/chat/completions", json=body)).text
        answers.append((kind, body, text, time.monotonic() - began_s))
        await asyncio.sleep(max(0, began_s + 1 - time.monotonic()))  # a quick error earns no turn


def as_stream(text):
    """A plain answer as the one event that the judge can read."""
    with suppress(ValueError, KeyError):
        whole = json.loads(text)
        choices = [choice | {"delta": choice["message"]} for choice in whole["choices"]]
        return f"data: {json.dumps(whole | {'choices': choices})}"
    return text


async def run(name, fault):
    strike, count = FAULTS.get(fault), 2 * len(ZONES) if "zone" in fault else 3
    engines, answers, numbers = [Engine() for _ in range(count)], [], itertools.count()
    headers = {"authorization": "Bearer " + "k" * 32}
    try:
        await asyncio.gather(*(engine.listening() for engine in engines))
        async with (
            gateway(name, [engine.url for engine in engines]) as url,
            httpx.AsyncClient(timeout=None, headers=headers, trust_env=False) as client,
            asyncio.TaskGroup() as tasks,
        ):
            for caller in range(CALLERS):
                tasks.create_task(keep_asking(client, url, numbers, answers, caller / CALLERS))
            await asyncio.sleep(FAULT_AT_S)
            if strike:
                await strike(engines, client)
    finally:
        for engine in engines:
            engine.end()
    lost, longest_s = Counter(), 0
    for kind, body, text, seconds in answers:
        if judge.is_whole(kind, body, judge.hear(as_stream(text)), SETTINGS):
            longest_s = max(longest_s, seconds)
        else:
            lost[kind] += 1
            if gateways.is_backstay(name):
                print(f"{name} lost {kind} after {seconds:.1f} s: {text[-300:]!r}", file=sys.stderr)
    cell = f"{lost.total()} of {len(answers)}"
    if not gateways.is_backstay(name):
        return cell
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(lost.items()))
    return f"{cell}{f' ({kinds})' if lost else ''}; {longest_s:.1f} s"


async def main(names, faults):
    print(f"| Fault | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for fault in faults:
        cells = [await run(name, fault) for name in names]
        print(f"| {fault} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GATEWAYS, default=GATEWAYS)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=["none", *FAULTS])
    arguments = parser.parse_args()
    names = arguments.only
    if missing := [name for name in names if not gateways.program(name)]:
        parser.error("; ".join(map(gateways.how_to_install, missing)))
    uvloop.run(main(names, arguments.faults))
