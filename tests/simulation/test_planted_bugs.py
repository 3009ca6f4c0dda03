"""Each of the simulation's checks can fail: a bug planted in the gateway is caught by name."""

import asyncio
import itertools
import logging

import pytest

from backstay.gateway.caller import Caller
from backstay.gateway.reply import Reply
from backstay.gateway.service import Gateway
from backstay.gateway.upstream import Pool
from backstay.policy.failover import Failover
from backstay.policy.replica import Replica
from backstay.policy.scheduler import Scheduler
from backstay.policy.tenant import Tenant
from backstay.wire.transcript import Transcript
from tests.simulation.plan import draw
from tests.simulation.world import Broken, simulate

MOST_SEEDS = 40
BUGS = {}


def bug(caught_as, where=lambda plan: True):
    """`where` picks plans that may bring it out, to save time."""

    def register(plant):
        BUGS[plant.__name__] = plant, caught_as, where

    return register


def _wrap(patch, owner, name, wrapper):
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **options: wrapper(real, *args, **options))


def _change_a_token(patch, copies):
    turn = itertools.count(1)

    def relay(real, self, attempt, data):
        is_word = data.count(b"data:") == 1 and b'"content":" ' in data
        if is_word and self.has_begun and next(turn) % 5 == 0:
            data = data * copies + b":\n\n"
        real(self, attempt, data)

    patch.setattr(Caller, "chunk_writer", lambda self: None)
    _wrap(patch, Reply, "relay", relay)


@bug("text:")
def a_dropped_token(patch):
    _change_a_token(patch, 0)


@bug("text:")
def a_repeated_token(patch):
    _change_a_token(patch, 2)


@bug("text:")
def a_seam_that_forgets_the_last_word(patch):
    _wrap(patch, Transcript, "text", lambda real, *args: real(*args).rsplit(" ", 1)[0])


def _resets_among_two_versions(plan):
    versions = {replica["version"] for replica in plan.config["replicas"]}
    resets = any(trouble.name == "reset" and trouble.for_s > 3 for trouble in plan.troubles)
    return resets and len(versions) == 2 and not plan.config["canary"]["enabled"]


def _has_a_long_freeze(plan):
    timeout_s = plan.config["failover"]["stall_timeout"]
    freezes = [t for t in plan.troubles if t.name == "freeze" and not t.ends_in_restart]
    return any(freeze.for_s > 3 * timeout_s for freeze in freezes)


@bug("text:", _resets_among_two_versions)
def a_stream_resumed_on_another_version(patch):
    patch.setattr(Replica, "version", property(lambda _: None, lambda *_: None), raising=False)


@bug("silence:")
def an_error_that_is_never_sent(patch):
    def refuse(real, self, refusal):
        self.caller.end(b"") if self.has_begun else real(self, refusal)

    _wrap(patch, Reply, "refuse", refuse)


@bug("lost:")
def a_stream_that_is_not_resumed(patch):
    _wrap(patch, Failover, "note_break", lambda real, *args: real(*args) and False)


@bug("counter:")
def a_leaked_slot(patch):
    def hold(real, self, is_long, slots, tokens):
        real(self, is_long, 0 if slots < 0 and self.state == "down" else slots, tokens)

    _wrap(patch, Replica, "hold", hold)


@bug("limit: max_concurrency")
def one_request_too_many_on_a_replica(patch):
    _wrap(patch, Replica, "has_room", lambda real, self, is_long, _, n: real(self, is_long, 0, n))


@bug("limit: (lane|global_concurrency)")
def lanes_that_never_fill(patch):
    patch.setattr(Scheduler, "_is_open", lambda *_: True)


@bug("limit: (tenant|user|\\d+ requests)")
def tenants_without_limits(patch):
    patch.setattr(Tenant, "check", lambda *_: None)


@bug("recovery:", _has_a_long_freeze)
def an_exclusion_never_lifted(patch):
    class Sticky(dict):
        def pop(self, key, default=None):
            return self.get(key, default) if key == "stall" else super().pop(key, default)

    def init(real, self, *args):
        real(self, *args)
        self.exclusions = Sticky()

    _wrap(patch, Replica, "__init__", init)


@bug("leak: .*connections")
def idle_connections_that_stay_open(patch):
    def take(self, now):
        while self.idle:
            self.idle.popitem()[0].pause(True)

    patch.setattr(Pool, "take", take)


@bug("leak: .*timers")
def a_timer_never_cancelled(patch):
    def admit(real, *args):
        asyncio.get_running_loop().call_later(7200, list)
        real(*args)

    _wrap(patch, Tenant, "admit", admit)


@bug("record:")
def records_that_call_everything_good(patch):
    def init(real, self, config, *, record, **options):
        def flatter(own):
            own.outcome = "good"
            record(own)

        real(self, config, record=flatter, **options)

    _wrap(patch, Gateway, "__init__", init)


@bug("log:")
def an_error_in_the_log(patch):
    def release(real, *args):
        logging.getLogger("backstay.gateway").error("a bug")
        real(*args)

    _wrap(patch, Tenant, "release", release)


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_and_its_seed_is_named(name, monkeypatch):
    plant, caught_as, where = BUGS[name]
    plant(monkeypatch)
    seeds = (seed for seed in range(10_000) if not draw(seed).warm_ups and where(draw(seed)))
    with pytest.raises(Broken, match=f"^{caught_as}") as caught:
        for seed in itertools.islice(seeds, MOST_SEEDS):
            simulate(seed)
    assert str(caught.value).endswith(f"python -m tests.simulation {seed}")
