"""Brings about each trouble of a plan, and ends it."""

import asyncio
import math
import random
from collections import defaultdict

from backstay.records.advice import Advice, Drain
from tests.simulation.plan import OPERATIONS, with_new_limits


class Troubles:
    def __init__(self, world):
        self._world = world
        # An engine has one trouble at a time, and so has an operator's hold on it.
        self._engines, self._holds = defaultdict(asyncio.Lock), defaultdict(asyncio.Lock)
        self._reloading = asyncio.Lock()
        self._drains, self._removed, self._advised = {}, set(), 0

    async def play(self, trouble):
        await asyncio.sleep(trouble.at_s)
        if trouble.name == "change limits":
            await self._reload(lambda config: with_new_limits(config, random))
        else:
            await asyncio.gather(*(self._strike(trouble, name) for name in trouble.replicas))

    async def _strike(self, trouble, name):
        world, is_operation = self._world, trouble.name in OPERATIONS
        async with (self._holds if is_operation else self._engines)[name]:
            spell = [trouble.name, world.lab.now(), math.inf]
            world.spells[name].append(spell)
            world.note(f"{name}: {trouble.name} {trouble.options or ''}")
            await (self._operate if is_operation else self._break)(trouble, name)
            world.note(f"{name}: {trouble.name} is over")
            spell[2] = world.lab.now()

    async def _break(self, trouble, name):
        world, sim = self._world, self._world.sims[name]
        world.deaths[name] += trouble.name in ("kill", "stop", "crash", "loading")
        match trouble.name:
            case "kill":
                await sim.kill()
            case "stop":
                await sim.stop()
            case "freeze":
                sim.freeze()
            case "black hole":
                sim.black_hole()
            case _:
                sim.set_fault(trouble.name, **trouble.options)
        await asyncio.sleep(trouble.for_s)
        if trouble.ends_in_restart:
            world.note(f"{name}: restart")
            world.deaths[name] += 1
            await sim.kill()
        sim.thaw()
        sim.reconnect()
        sim.clear_fault()
        await sim.start()

    async def _operate(self, trouble, name):
        world = self._world
        if trouble.name != "remove":
            self._drains[name] = Drain(0, move=trouble.name == "drain and move")
            self._advise()
        elif len(self._removed) + 1 < len(world.sims):
            self._removed.add(name)
            await self._reload()
        else:
            return
        world.barred_s[name] = world.lab.now()
        await asyncio.sleep(trouble.for_s)
        del world.barred_s[name]
        if self._drains.pop(name, None):
            self._advise()
        else:
            self._removed.remove(name)
            await self._reload()

    def _advise(self):
        self._advised += 1
        gateway = self._world.gateway
        gateway.process.run(gateway.gateway.advise, Advice(self._advised, dict(self._drains)))

    async def _reload(self, change=dict):
        world = self._world
        async with self._reloading:
            config = change(world.config)
            world.note("reload")
            world.configs.append(entry := [math.inf, config])
            replicas, rest = world.arguments(config, without=self._removed)
            await world.gateway.reload(*replicas, **rest)
            entry[0], world.config = world.lab.now(), config
