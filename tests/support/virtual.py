"""The real gateway and real simulated engines, on a virtual clock and a network in memory.

Nothing sleeps and no socket opens. A seed decides everything, so times may be asserted.

    def test_a_stream_outlives_its_replica():  # not async, and no fixture
        async def scenario(lab):
            a, b = await lab.sim(), await lab.sim(engine="sglang")  # any SimSettings
            gateway = await lab.gateway(a, b, limits={"request_timeout": 60})  # any Config
            reply = gateway.chat("Hello", stream=True)  # sent at once
            await lab.until(lambda: reply.first_token_s)
            await a.kill()
            assert (await reply).status_code == 200

        run(scenario, seed=1)

run: returns what the scenario does. It fails, as the `lab` fixture does, if a counter is left
    above zero or an ERROR was logged.
lab: `sim`, `gateway`, `now()`, `until(condition)`, `logs`, `network.latency_s`,
    `network.split_rate`, `loop.on_step`. Wait with `asyncio.sleep`. Unlike the fixture's, its
    engines and its polls keep their default speeds. Canaries are off unless asked for.
sim: a SimServer (`set_fault`, `clear_fault`, `stats`, `await kill()`, `await stop()`), and
    `await restart()`, `freeze()`, `thaw()`, `black_hole()`, `reconnect()`.
gateway: `chat`, `post`, `get`, `status()`, `records`, `verdicts(index)`, `await settled()`,
    `await reload(*sims, **config)`, and `gateway`, the Gateway itself.
reply: `status_code`, `headers`, `body`, `text`, `json()`, `first_token_s`, `duration_s`,
    `ending`, `cancel()`. `events`, `text_of` and `code` of tests.support.gateway take one.
"""

import asyncio
import json
import logging

from backstay.config.schema import Config
from backstay.gateway.service import Gateway
from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings
from tests.support.gateway import CHAT, Running, chat_body
from tests.support.virtual_client import Client
from tests.support.virtual_loop import START_S, Process, VirtualLoop
from tests.support.virtual_network import Network
from tests.support.virtual_patches import patched, seeded

PATIENCE_S = 600
_LONGEST_RUN_S = 7 * 86_400


async def until(condition, patience_s=PATIENCE_S, step_s=0.005):
    loop = asyncio.get_running_loop()
    deadline_s = loop.time() + patience_s
    while not (value := condition()):
        assert loop.time() < deadline_s, "gave up waiting"
        await asyncio.sleep(step_s)
    return value


class VirtualSim(SimServer):
    def __init__(self, loop, settings):
        super().__init__(settings)
        self.process, self._loop = Process(), loop

    async def start(self):
        await self.process.spawn(super().start())

    async def stop(self):
        self.thaw()
        await self.process.spawn(super().stop())

    async def kill(self):
        self.process.run(self._die)
        self.thaw()
        await self._all_closed.wait()

    async def restart(self):
        await self.kill()
        await self.start()

    def set_fault(self, name, /, **options):
        self.process.run(super().set_fault, name, **options)

    def clear_fault(self):
        self.process.run(super().clear_fault)

    def freeze(self):
        """As SIGSTOP: its kernel still accepts connections and bytes."""
        self._loop.freeze(self.process)

    def thaw(self):
        self._loop.thaw(self.process)

    def black_hole(self):
        """It runs on, but no packet reaches or leaves it until `reconnect`."""
        self.process.is_cut_off = True

    def reconnect(self):
        self.process.is_cut_off = False
        while self.process.undelivered:
            self.process.undelivered.pop(0)()

    def requests(self):
        """Each request that it has read and not answered, unless the sender has hung up."""
        return [
            (connection, connection._current)
            for connection in self._connections
            if connection._current is not None and not connection._transport.peer.is_closing()
        ]

    def _bind(self):
        return self._loop.network.bind(self.port)


def _config(engines, each, config):
    replicas = [
        {"name": name, **(each or {}), **(e if isinstance(e, dict) else {"url": e.url})}
        for name, e in zip("abcdefghijklmnopqrstuvwxyz", engines, strict=False)
    ]
    return Config.model_validate({"canary": {"enabled": False}, **config, "replicas": replicas})


class VirtualGateway:
    counters, verdicts = Running.counters, Running.verdicts

    def __init__(self, loop, config):
        self.process, self.records = Process(), []
        self.gateway = Gateway(config, secret=b"s" * 32, record=self.records.append)
        self.status = self.gateway.status
        self.port = self.process.run(loop.network.bind)
        self.client = Client(loop, self.port.number)

    def chat(self, text="Hello", *, headers=None, **fields):
        return self.post(CHAT, chat_body(text, **fields), headers)

    def post(self, path, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.client.send("POST", path, content, headers)

    def get(self, path, headers=None):
        return self.client.send("GET", path, b"", headers)

    async def reload(self, *engines, each=None, **config):
        await self.process.spawn(self.gateway.reconfigure(_config(engines, each, config)))

    async def settled(self):
        await until(lambda: not any(self.counters()), step_s=0.1)

    async def stop(self, grace_s=0):
        await self.process.spawn(self.gateway.stop(grace_s))


class VirtualLab(logging.Handler):
    until = staticmethod(until)

    def __init__(self, loop):
        super().__init__()
        self.loop, self.network = loop, loop.network
        self.sims, self.gateways = [], []
        self.logs = []  # (time, level, message)
        self.errors = []

    def now(self):
        return self.loop.time() - START_S

    async def sim(self, **settings):
        self.sims.append(sim := VirtualSim(self.loop, SimSettings(**settings)))
        await sim.start()
        return sim

    async def gateway(self, *engines, each=None, **config):
        """Replicas are named a, b, c. An engine may be given as a dict of its config."""
        self.gateways.append(running := VirtualGateway(self.loop, _config(engines, each, config)))
        await running.process.spawn(running.gateway.start(running.port))
        await until(lambda: all(r.state != "unknown" for r in running.status().replicas))
        return running

    def emit(self, record):
        self.logs.append((self.now(), record.levelname, self.format(record)))
        if record.levelno >= logging.ERROR:
            self.errors.append(self.logs[-1][2])

    async def _play(self, scenario):
        try:
            async with asyncio.timeout(_LONGEST_RUN_S):
                result = await scenario(self)
        finally:
            self.loop.on_step = None
            for running in self.gateways:
                await running.stop()
            for sim in self.sims:
                await sim.kill()
        for running in self.gateways:
            await running.settled()
        return result


def run(scenario, seed=0):
    with seeded(seed):
        loop = VirtualLoop(Network)
        lab, root = VirtualLab(loop), logging.getLogger()
        root.addHandler(lab)
        try:
            with patched(loop.time):
                try:
                    result = loop.run_until_complete(
                        Process().run(loop.create_task, lab._play(scenario))
                    )
                finally:
                    _cancel_tasks(loop)
        finally:
            root.removeHandler(lab)
            loop.close()
    assert not lab.errors, "\n".join(["an ERROR was logged:", *lab.errors])
    return result


def _cancel_tasks(loop):
    loop.on_step = None
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
