"""Plays one seed: the load and the troubles under every check, and then the recovery."""

import asyncio
from collections import Counter, defaultdict
from unittest import mock

from tests.simulation import audit
from tests.simulation.answers import Writings
from tests.simulation.callers import Caller
from tests.simulation.plan import Ask, draw
from tests.simulation.steps import Steps
from tests.simulation.troubles import Troubles
from tests.support.virtual import run

RECOVERY_S = 240
_TIDYING_S = 40


class Broken(AssertionError):
    """Its message begins with the kind of check that failed."""


def simulate(seed, plan=None):
    world = World(plan or draw(seed))
    try:
        with mock.patch("backstay.sim.job.Writer", world.writings.writer):
            run(world.play, seed)
    except Exception as error:
        replay = f".venv/bin/python -m tests.simulation {seed}"
        broken = Broken(f"{error}\nSeed {seed}, at {world.failed_s:.4f} s. Replay it: {replay}")
        broken.world = world
        raise broken from error
    return world


class World:
    def __init__(self, plan):
        self.plan, self.config = plan, plan.config
        self.configs = [[0, plan.config]]  # each, with when it came wholly into force
        self.writings = Writings()
        self.sims, self.callers = {}, []
        self.spells = defaultdict(list)  # of trouble, by replica: its name, from and until
        self.deaths = Counter()  # troubles that may look like a crash, by replica
        self.barred_s = {}  # since when a replica has been drained or removed
        self.failed_s = 0

    def note(self, text):
        self.lab.logs.append((self.lab.now(), "-", text))

    def fail(self, message):
        if not self._failure.done():
            self.failed_s = self.lab.now()
            self._failure.set_result(message)

    def arguments(self, config, without=()):
        rest = dict(config)
        replicas = [own for own in rest.pop("replicas") if own["name"] not in without]
        return [own | {"url": self.sims[own["name"]].url} for own in replicas], rest

    def configs_since(self, time_s):
        first = max(i for i, (from_s, _) in enumerate(self.configs) if from_s <= time_s)
        return [config for _, config in self.configs[first:]]

    def version_of(self, name):
        return self.writings.versions[self.sims[name].process]

    def replicas_of(self, lane):
        pool = next(own.get("pool") for own in self.config["lanes"] if own["name"] == lane)
        return [own["name"] for own in self.config["replicas"] if own.get("pool") == pool]

    def was_troubled(self, name, from_s, until_s, kinds=None):
        return any(
            began_s <= until_s and ended_s >= from_s and (kinds is None or kind in kinds)
            for kind, began_s, ended_s in self.spells[name]
        )

    def fit_replicas(self):
        """Those never troubled, and those that the gateway has since taken back."""
        back = {own.name for own in self.gateway.status().replicas if _serves(own)}
        return [name for name in self.sims if name in back or not self.spells[name]]

    async def play(self, lab):
        self.lab, self._failure = lab, lab.loop.create_future()
        story = asyncio.create_task(self._tell())
        await asyncio.wait([story, self._failure], return_when=asyncio.FIRST_COMPLETED)
        lab.loop.on_step = None
        if not story.done():
            story.cancel()
            await asyncio.wait([story])
        assert not self._failure.done(), self._failure.result()
        self.failed_s = lab.now()
        story.result()

    async def _tell(self):
        lab = self.lab
        await self._start()
        at_rest = await self._at_rest()
        self._steps, troubles = Steps(self), Troubles(self)
        lab.loop.on_step = self._step
        for _ in range(self.plan.warm_ups):
            await self._call(Ask(0, fields={"stream": True, "max_tokens": 1}))
        await asyncio.gather(
            *map(self._call, self.plan.asks), *map(troubles.play, self.plan.troubles)
        )
        self.note("the troubles are over")
        await self._recover()
        await self._check_nothing_is_left(at_rest)
        audit.check_totals(self)

    async def _start(self):
        lab = self.lab
        vars(lab.network).update(self.plan.network)
        for own in self.config["replicas"]:
            sim = self.sims[own["name"]] = await lab.sim(**self.plan.engines[own["name"]])
            self.writings.versions[sim.process] = own["version"]
        await asyncio.sleep(max(sim.settings.load_s for sim in lab.sims) + 0.1)
        replicas, rest = self.arguments(self.config)
        self.gateway = await lab.gateway(*replicas, **rest)
        await lab.until(lambda: all(map(_serves, self.gateway.status().replicas)))
        # Nothing can tell that a replica with no peer was wrong from its very first canary.
        if self.config["canary"]["enabled"]:
            await lab.until(lambda: all(r.canary.answered for r in self.gateway.status().replicas))

    def _step(self):
        try:
            self._steps.check()
            assert not self.lab.errors, f"log: {self.lab.errors[0]}"
        except Exception as error:
            self.fail(str(error) if isinstance(error, AssertionError) else repr(error))
            self.lab.loop.on_step = None

    async def _call(self, ask):
        await asyncio.sleep(ask.at_s)
        ask.number = len(self.callers)
        self.callers.append(caller := Caller(self, ask))
        await caller.behave()
        if request_id := caller.reply.headers.get("x-request-id"):
            await self.lab.until(lambda: not caller.is_there)
            found = [record for record in self.gateway.records if record.id == request_id]
            assert len(found) == 1, f"record: {len(found)} for\n  {caller}"
            audit.check_request(self, caller, found[0])
        return caller

    async def _recover(self):
        """Rounds of requests, until each replica has served one and a whole round succeeds."""
        unproven, deadline_s = set(self.sims), self.lab.now() + RECOVERY_S
        pause_s = 1
        while True:
            await asyncio.sleep(pause_s)
            status = self.gateway.status()
            is_back = all(own.state == "ready" and not own.exclusions for own in status.replicas)
            if is_back:
                callers = await self._round()
                served = [caller for caller in callers if not caller.hearing.heard.error]
                unproven -= {caller.reply.headers.get("x-backstay-replica") for caller in served}
                status = self.gateway.status()
                if served == callers and not unproven and all(map(_serves, status.replicas)):
                    return
            states = [(r.name, r.state, r.breaker, r.exclusions) for r in status.replicas]
            assert self.lab.now() < deadline_s, f"recovery: {sorted(unproven)} unused; {states}"
            pause_s = min(pause_s + 0.5, 10)

    async def _round(self):
        """One at a time, so that no limit refuses any."""
        has_pool = any(lane.get("pool") for lane in self.config["lanes"])
        big = self.replicas_of("long") if has_pool else ()
        sizes = ["long" if name in big else "short" for name in self.sims]
        if self.config["location"]["zone"]:  # the far zones get one request in twenty
            sizes *= 5
        fields = {"stream": True, "temperature": 0, "max_tokens": 2}
        return [await self._call(Ask(0, size=size, fields=fields)) for size in sorted(sizes)]

    def _holdings(self):
        loop, process = self.lab.loop, self.gateway.process
        held = Counter(f"task {task.get_coro().__qualname__}" for task in asyncio.all_tasks())
        held["timers"] = len(loop.timers(process))
        held["connections"] = sum(end.process is process for end in self.lab.network.open)
        return held

    async def _at_rest(self):
        """The least that the gateway holds while it only polls."""
        least = self._holdings()
        for _ in range(4):
            await asyncio.sleep(0.13)
            least &= self._holdings()
        least["connections"] = len(self.sims)
        return least

    async def _check_nothing_is_left(self, at_rest):
        gateway, deadline_s = self.gateway, self.lab.now() + _TIDYING_S
        gateway.client.close_idle()
        if self.config["canary"]["enabled"]:  # so frequent that one is always under way
            replicas, rest = self.arguments(self.config | {"canary": {"interval": 3600}})
            await gateway.reload(*replicas, **rest)
        while left := self._leftovers(at_rest):
            assert self.lab.now() < deadline_s, f"leak: {dict(left)}"
            await asyncio.sleep(0.13)
        self.lab.loop.on_step = None
        await gateway.stop()
        await asyncio.sleep(1)
        left = self._holdings() - Counter({name: 1 for name in at_rest if name in _OWN_TASKS})
        assert not left, f"leak: after the stop, {dict(left)}"

    def _leftovers(self, at_rest):
        status, left = self.gateway.status(), self._holdings() - at_rest
        left["counters"] = sum(self.gateway.counters()) + status.connections
        left["exclusions"] = sum(len(replica.exclusions) for replica in status.replicas)
        left["at engines"] = sum(s.stats().running + s.stats().waiting for s in self.sims.values())
        return +left


_OWN_TASKS = ("task VirtualLab._play", "task World._tell")


def _serves(replica):
    return (replica.state, replica.breaker) == ("ready", "closed") and not replica.exclusions
