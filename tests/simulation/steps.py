"""What must hold whenever the clock is about to move: limits, and the gateway's counters.

Requests are counted where they are, at the engines and the callers.
"""

import math
from collections import Counter, defaultdict

from tests.simulation.answers import TAG
from tests.simulation.plan import SHORT_LANE_TOKENS
from tests.support.gateway import CHAT

# An attempt that was under way before an order may take this long to connect and arrive.
_ARRIVAL_S = 0.5
# Tokens in flight are estimated from a prompt's bytes, unless it is near a limit.
_ESTIMATE_ERROR = 1.25


class Steps:
    def __init__(self, world):
        self._world = world
        self._open = []  # callers that the gateway may still hold
        self._followed = 0
        self._seen = {}  # by connection: the request on it, and whose that is
        self._running = {}
        self._activity = None

    def check(self):
        world = self._world
        self._open = [c for c in self._open if c.is_there] + world.callers[self._followed :]
        self._followed = len(world.callers)
        running = {name: self._at(name, sim) for name, sim in world.sims.items()}
        if has_changed := running != self._running:
            self._running = running
            self._check_limits(running)
        # The status is dear, and says nothing new if the gateway has not run or has only polled.
        activity = world.gateway.process.callbacks if self._open else -self._followed
        if has_changed or activity != self._activity:
            self._activity = activity
            self._check_counters(running, world.gateway.status())

    def _at(self, name, sim):
        """The callers whose requests an engine holds, less those that it is being told to drop."""
        callers = []
        for connection, request in sim.requests():
            if request.path != CHAT:
                continue
            seen = self._seen.get(connection)
            if seen is None or seen[0] is not request:
                tag = TAG.search(request.body.decode())
                seen = self._seen[connection] = request, tag and self._world.callers[int(tag[1])]
                if tag:
                    self._check_arrival(name, seen[1])
            if seen[1]:
                callers.append(seen[1])
        return callers

    def _check_arrival(self, name, caller):
        world, now = self._world, self._world.lab.now()
        caller.reached.append(name)
        assert caller.ask.size != "too long", f"limit: max_input_tokens\n  {caller}"
        assert name in world.replicas_of(caller.lane), f"limit: {name} is of another pool"
        if not world.was_troubled(name, now - 4, now, ("freeze", "black hole")):
            was_barred = world.barred_s.get(name, math.inf) < now - _ARRIVAL_S
            assert not was_barred, f"limit: {name} is drained or removed, and got\n  {caller}"

    def _check_limits(self, running):
        everyone = [caller for callers in running.values() for caller in callers]
        self._hold("global_concurrency", everyone, lambda c: c["limits"]["global_concurrency"])
        for name, callers in running.items():
            self._check_replica(name, callers)
        for name, callers in _grouped(everyone, lambda caller: caller.lane):
            self._hold(
                f"lane {name}", callers, lambda c, n=name: _named(c["lanes"], n)["concurrency"]
            )
        attempts = Counter(everyone)
        most = 2 if self._world.config["hedging"]["enabled"] else 1
        assert max(attempts.values(), default=0) <= most, "limit: one request runs too many times"
        for name, callers in _grouped(attempts, lambda caller: caller.ask.tenant):
            self._hold(
                f"tenant {name}", callers, lambda c, n=name: c["tenants"][n].get("concurrency")
            )
        for (_, user), callers in _grouped(attempts, lambda c: (c.ask.tenant, c.ask.user)):
            if user:
                self._hold(f"user {user}", callers, lambda c: c["limits"]["per_user_concurrency"])

    def _check_replica(self, name, callers):
        def own(key):
            return lambda config: _named(config["replicas"], name)[key]

        self._hold(f"max_concurrency of {name}", callers, own("max_concurrency"))
        if len(callers) > 1:
            tokens = sum(caller.hearing.prompt_tokens for caller in callers) / _ESTIMATE_ERROR
            tokens -= SHORT_LANE_TOKENS * (len(self._world.config["lanes"]) - 1)
            self._hold(f"max_batch_tokens of {name}", callers, own("max_batch_tokens"), tokens)

    def _hold(self, what, callers, limit_of, amount=None):
        """A reload that lowers a limit does not stop the requests from before it."""
        if len(callers) > 1:
            configs = self._world.configs_since(min(caller.sent_s for caller in callers))
            limit = max(limit_of(config) or math.inf for config in configs)
            amount = len(callers) if amount is None else amount
            numbers = [caller.ask.number for caller in callers]
            assert amount <= limit, f"limit: {what} is {limit}, with {amount} running: {numbers}"

    def _check_counters(self, running, status):
        world, held = self._world, status.requests_in_flight
        there = [caller for caller in self._open if caller.is_there]
        on_the_way = sum(not caller.is_delivered for caller in there)
        unrecorded = len(world.callers) - on_the_way - len(world.gateway.records)
        assert held == unrecorded, f"counter: {held} in flight, and {unrecorded} have no record"
        assert held <= len(there), f"counter: {held} in flight, for {len(there)} callers"
        assert bool(status.body_bytes) == bool(held) or on_the_way, "counter: body_bytes"
        slots = 0
        for replica in status.replicas:
            own, real = replica.requests_in_flight, len(running[replica.name])
            assert own >= real, f"counter: {replica.name} runs {real}, and is said to run {own}"
            assert bool(own) == bool(replica.tokens_in_flight), f"counter: tokens on {replica.name}"
            slots += own
        started = sum(lane.running for lane in status.lanes)
        assert slots == started, f"counter: replicas run {slots}, and lanes {started}"
        placed = started + sum(lane.queued for lane in status.lanes)
        admitted = sum(tenant.requests_in_flight for tenant in status.tenants)
        most = admitted * (2 if world.config["hedging"]["enabled"] else 1)
        assert placed <= most, f"counter: {placed} places are held by {admitted} requests"
        assert admitted <= held, f"counter: tenants have {admitted} of {held} requests"
        for tenant in status.tenants:
            if own := tenant.requests_in_flight:
                real = sum(caller.ask.tenant == tenant.name for caller in there)
                assert tenant.users_in_flight <= own <= real, f"counter: tenant {tenant.name}"
        if there:
            waited_s = world.lab.now() - there[0].sent_s
            most_s = world.config["limits"]["request_timeout"] + 0.5 + 60 * there[0].is_slow
            assert waited_s < most_s, f"limit: request_timeout has passed for\n  {there[0]}"


def _grouped(callers, key):
    groups = defaultdict(list)
    for caller in callers:
        groups[key(caller)].append(caller)
    return groups.items()


def _named(parts, name):
    return next(part for part in parts if part["name"] == name)
