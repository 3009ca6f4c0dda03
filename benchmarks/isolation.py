"""What one caller feels of another, on simulated replicas: `python -m benchmarks.isolation`."""

import argparse
import asyncio
import itertools
import json
import statistics
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import uvloop

from backstay.config.load import load_config
from tests.support.serve import BACKSTAY, serve

EXAMPLE = load_config(Path(__file__).parents[1] / "examples" / "isolation.yaml")
LIMITS, LANES = (EXAMPLE.model_dump(mode="json")[key] for key in ("limits", "lanes"))
ANSWER_TOKENS = 16
_numbers = itertools.count()


@contextmanager
def simulated(count, *flags):
    with ExitStack() as stack:
        command = [*BACKSTAY, "sim", "--listen", "127.0.0.1:0", *flags]
        engines = [
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)
        ]
        for engine in engines:
            stack.enter_context(engine)
            stack.callback(engine.terminate)
        lines = [engine.stdout.readline() for engine in engines]
        yield [next(word for word in line.split() if word.startswith("http")) for line in lines]


@asynccontextmanager
async def calling(config):
    with serve(config) as served:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=served.url, timeout=120, limits=limits) as client:
            yield client, served


async def ask(client, words=20, tokens=ANSWER_TOKENS, user=None):
    """The status, and the seconds taken. No two prompts share a prefix."""
    messages = [{"role": "user", "content": f"{next(_numbers)}{' word' * words}"}]
    body = {"model": "sim", "messages": messages, "max_tokens": tokens, "ignore_eos": True}
    content, start_s = json.dumps(body | {"user": user}), time.monotonic()
    reply = await client.post("/v1/chat/completions", content=content)
    return reply.status_code, time.monotonic() - start_s


@asynccontextmanager
async def flood(client, callers, **request):
    async def keep_asking(delay_s):
        await asyncio.sleep(delay_s)
        while True:
            if (await ask(client, **request))[0] != 200:
                await asyncio.sleep(1)

    tasks = [asyncio.create_task(keep_asking(n / callers)) for n in range(callers)]
    try:
        await asyncio.sleep(4 if callers else 0)
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def pasted_manual():
    with simulated(2) as urls:
        config = {"replicas": urls, "limits": LIMITS, "lanes": LANES}
        # The engines' counters cannot tell a canary from a caller's request.
        async with calling(config | {"canary": {"enabled": False}}) as (client, _):
            results = [await ask(client, words=120_000) for _ in range(20)]
            stats = [(await client.get(f"{url}/sim/stats")).json() for url in urls]
            reached = sum(each["requests"] + each["tokenize_calls"] for each in stats)
            greedy = await asyncio.gather(*(ask(client, tokens=50, user="ann") for _ in range(20)))
    median_ms = statistics.median(seconds for _, seconds in results) * 1000
    print(f"120,000 tokens, 20 times: {_statuses(results)} in a median of {median_ms:.0f} ms;")
    print(f"{reached} calls reached an engine.\n")
    print(f"One user's 20 concurrent requests: {_statuses(greedy)}.\n")


async def long_flood(requests):
    own_pool = [LANES[0] | {"pool": "quick"}, LANES[1]]
    print("| Short requests | Statuses | Queued | p50 (ms) | p99 (ms) | p99 over the idle one |")
    print("|---|---|---|---|---|---|")
    idle_s = None
    for title, lanes, callers in (
        ("No flood", LANES, 0),
        ("Flood, no lanes", [], 40),
        ("Flood, lanes", LANES, 40),
        ("Flood, lanes with a pool each", own_pool, 40),
    ):
        with simulated(2) as urls:
            pool = "quick" if lanes is own_pool else "default"
            config = {"replicas": [{"url": urls[0], "pool": pool}, urls[1]], "limits": LIMITS}
            async with calling(config | {"lanes": lanes}) as (client, served):
                async with flood(client, callers, words=7000, tokens=64):
                    asking = []
                    for _ in range(requests):
                        asking.append(asyncio.create_task(ask(client)))
                        await asyncio.sleep(0.2)
                    results = await asyncio.gather(*asking)
                queued = await _short_requests_queued(served)
        cuts = statistics.quantiles([seconds for _, seconds in results], n=100, method="inclusive")
        idle_s = idle_s or cuts[98]
        figures = f"{cuts[49] * 1000:.0f} | {cuts[98] * 1000:.0f} | {cuts[98] / idle_s:.2f}x"
        print(f"| {title} | {_statuses(results)} | {queued} | {figures} |", flush=True)
    print()


async def _short_requests_queued(served):
    await asyncio.sleep(1)  # for the journal's last batch
    return sum(record.queue_s > 0 for record in served.records() if record.input_tokens < 100)


async def greedy_user(requests):
    with simulated(1, "--slots", "16") as urls:
        async with calling({"replicas": urls}) as (client, served):
            async with flood(client, 96, tokens=50, user="greedy"):
                await asyncio.sleep(6)  # what the engine queued while its capacity was learned
                polite = [await ask(client, tokens=50, user="polite") for _ in range(requests)]
                greedy = await ask(client, tokens=50, user="greedy")
            alone_s = min([(await ask(client, tokens=50))[1] for _ in range(2)])
            replica = served.status()["gateway"]["replicas"][0]
    times = [seconds for _, seconds in polite]
    print(f"96 callers of one user on 16 slots ({replica['max_concurrency']} learned):")
    print(f"a request takes {alone_s:.2f} s on the idle engine and the flood's {greedy[1]:.2f} s.")
    print(
        f"A second user's {_statuses(polite)} take a median of {statistics.median(times):.2f} s "
        f"and at most {max(times):.2f} s."
    )


def _statuses(results):
    counts = Counter(status for status, _ in results)
    return ", ".join(f"{count} x {status}" for status, count in sorted(counts.items()))


async def main(requests):
    await pasted_manual()
    await long_flood(requests)
    await greedy_user(max(3, requests // 10))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200, help="short requests for each row")
    uvloop.run(main(parser.parse_args().requests))
