"""The gateway keeps its promises under the fleets, loads and troubles that seeds draw."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from backstay.sim.faults import OPTIONS
from tests.simulation.plan import OPERATIONS, OUTAGES, draw
from tests.simulation.world import simulate

QUICK_SEEDS = range(35)
LONG_SEEDS = range(35, 2535)
_BATCH = 25


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_every_check_holds(seed):
    simulate(seed)


@pytest.mark.long
@pytest.mark.parametrize("first", LONG_SEEDS[::_BATCH])
def test_every_check_holds_for_thousands_of_seeds(first):
    for seed in range(first, first + _BATCH):
        simulate(seed)


def test_the_quick_seeds_draw_every_trouble():
    drawn = {trouble.name for seed in QUICK_SEEDS for trouble in draw(seed).troubles}
    assert drawn == {*OPTIONS, *OUTAGES, *OPERATIONS} - {"none"}


def _trace(seed):
    world = simulate(seed)
    replies = [(c.reply.headers, c.reply.body, c.reply.duration_s) for c in world.callers]
    return replies, world.gateway.records, world.lab.logs


def test_a_seed_gives_the_same_bytes_at_the_same_times_whatever_ran_before():
    first = [_trace(seed) for seed in (1, 2, 3)]
    assert [_trace(seed) for seed in (3, 2, 1)] == first[::-1]
    assert first[0] != first[1]


def test_the_replay_command_tells_the_same_story_in_any_process():
    def story(hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.simulation", "4"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    assert (told := story("1")) == story("2")
    assert "the troubles are over" in told
