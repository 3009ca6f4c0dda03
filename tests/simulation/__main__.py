"""`python -m tests.simulation SEED` tells one seed's story. `FIRST LAST` lists those that fail."""

import logging
import sys

from tests.simulation.world import Broken, simulate
from tests.support.virtual_loop import START_S
from tests.support.virtual_patches import UNIX_OFFSET_S


def story(world):
    lines = [(at_s, f"{level} {text}") for at_s, level, text in world.lab.logs]
    numbers = {c.reply.headers.get("x-request-id"): c.ask.number for c in world.callers}
    for record in world.gateway.records:
        began_s = record.time_s - UNIX_OFFSET_S - START_S
        attempts = " ".join(f"{own.replica}:{own.verdict}" for own in record.attempts)
        text = f"#{numbers.get(record.id, '?')} {record.id} from {began_s:.4f}: {record.status}"
        lines.append((began_s + record.duration_s, f"{text} {record.reason} [{attempts}]"))
    return [f"{at_s:9.4f} {text}" for at_s, text in sorted(lines)]


def replay(seed):
    logging.getLogger("backstay").setLevel(logging.INFO)
    try:
        world, failure = simulate(seed), None
    except Broken as broken:
        world, failure = broken.world, broken
    plan = world.plan
    print(*plan.engines.items(), *plan.config.items(), plan.network, *story(world), sep="\n")
    print(failure or "Every check held.")
    return failure is not None


def search(first, last):
    failures = 0
    for seed in range(first, last + 1):
        try:
            simulate(seed)
        except Broken as broken:
            failures += 1
            print(seed, str(broken).partition("\n")[0], flush=True)
    return failures > 0


if __name__ == "__main__":
    seeds = [int(word) for word in sys.argv[1:]]
    sys.exit(replay(*seeds) if len(seeds) == 1 else search(*seeds))
