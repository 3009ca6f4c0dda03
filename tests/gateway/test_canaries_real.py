import asyncio
import os
import random
import shutil
import time

import pytest

from backstay.runtime.llamacpp import command
from tests.support.bit_flips import flip_exponent_bits
from tests.support.gateway import until
from tests.support.llamacpp import free_port, llama_server, running, server_and_model

pytestmark = pytest.mark.real

SOAK_S = float(os.environ.get("BACKSTAY_SOAK_S", 600))


def canaries(gateway):
    return [replica.canary for replica in gateway.status().replicas]


async def test_a_real_replica_with_flipped_exponent_bits_is_taken_out(lab, tmp_path):
    server, model = server_and_model()
    copy, port = tmp_path / model.name, free_port()
    shutil.copyfile(model, copy)
    with llama_server() as healthy, running(command(server, copy, port=port), port) as victim:
        gateway = await lab.gateway(healthy, victim, canary={"interval": "1s"}, poll_interval=1)
        await until(lambda: all(canary.state == "good" for canary in canaries(gateway)))
        assert canaries(gateway)[0].identity == canaries(gateway)[1].identity
        flip_exponent_bits(copy, seed=0, bits=[30])
        await until(lambda: canaries(gateway)[1].quarantines)
        for _ in range(3):
            reply = await gateway.chat(model="smol", max_tokens=2)
            assert (reply.status_code, reply.headers["x-backstay-replica"]) == (200, "a")
        assert [canary.state for canary in canaries(gateway)] == ["good", "wrong"]
    copy.unlink()


@pytest.mark.long
@pytest.mark.timeout(SOAK_S + 300)
async def test_healthy_busy_real_replicas_are_never_quarantined(lab):
    """Bursts fill every slot. The pauses let a canary meet an idle replica with a used cache."""
    rng, answers, differences, held = random.Random(0), [], {}, set()

    async def call(until_s):
        while time.monotonic() < until_s:
            prompt = " ".join(str(rng.randrange(1000)) for _ in range(rng.randrange(1, 8)))
            body = {"model": "smol", "prompt": prompt, "max_tokens": rng.randrange(8, 40)}
            answers.append((await gateway.post("/v1/completions", body)).status_code)

    async def load():
        while (now := time.monotonic()) < began_s + SOAK_S:
            await asyncio.gather(*(call(min(now + 40, began_s + SOAK_S)) for _ in range(4)))
            await asyncio.sleep(min(8, began_s + SOAK_S - time.monotonic()))

    with llama_server() as split, llama_server("--kv-unified") as shared:
        gateway = await lab.gateway(split, shared, canary={"interval": "2s"}, poll_interval=1)
        await until(lambda: all(canary.answered for canary in canaries(gateway)))
        began_s, loading = time.monotonic(), asyncio.create_task(load())
        while not loading.done():
            await asyncio.sleep(0.05)
            for replica in gateway.status().replicas:
                differences[replica.name, replica.canary.answered] = replica.canary.difference or 0
                if replica.exclusions:
                    held.add((replica.name, replica.canary.answered, replica.canary.reason))
        await loading
        print(
            f"{time.monotonic() - began_s:.0f} s, {len(answers)} requests, {len(differences)} "
            f"canaries, {sum(by > 0.01 for by in differences.values())} of which drifted, by at "
            f"most {max(differences.values()):.3f}. Held for a second look: {sorted(held)}"
        )
        assert [canary.quarantines for canary in canaries(gateway)] == [0, 0]
        assert all(canary.served_wrong is None for canary in canaries(gateway))
        assert len(differences) > SOAK_S / 10 and set(answers) == {200}
