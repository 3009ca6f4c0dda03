"""Takes from Backstay's modules all that differs between runs: clocks, entropy and addresses.

The modules are scanned, so that a new one is covered without a word here.
"""

import contextlib
import enum
import importlib
import pkgutil
import random
import secrets
import time
from functools import cache
from types import FunctionType

import pytest

from backstay.gateway.worker import Worker

UNIX_OFFSET_S = 1_800_000_000
_CLOCKS = ("monotonic", "perf_counter", "time")
_PACKAGES = ("gateway", "policy", "sim", "engines", "wire", "records")
# Only these keep objects in sets, and they make none on import.
_HASHED = ("backstay.gateway.", "backstay.policy.", "backstay.sim.connection")


class _Module:
    def __init__(self, real, **changes):
        self.__dict__.update(vars(real), **changes)


@cache
def _scan():
    """Each name that holds a clock or entropy, each cell that does, and each id-hashed class."""
    sought = {id(thing) for thing in (time, random, secrets, random.Random)}
    sought |= {id(getattr(time, clock)) for clock in _CLOCKS}
    names, cells, classes = [], [], []
    for package in _PACKAGES:
        path = importlib.import_module(f"backstay.{package}").__path__
        for found in pkgutil.walk_packages(path, f"backstay.{package}."):
            module = importlib.import_module(found.name)
            for name, value in vars(module).items():
                if id(value) in sought:
                    names.append((module, name))
                elif isinstance(value, type) and value.__module__ == found.name:
                    # A dataclass keeps its default factories in the closure of `__init__`.
                    if isinstance(init := vars(value).get("__init__"), FunctionType):
                        cells += [
                            c for c in init.__closure__ or () if id(c.cell_contents) in sought
                        ]
                    by_id = value.__hash__ is object.__hash__ and not issubclass(value, enum.Enum)
                    if by_id and found.name.startswith(_HASHED):
                        classes.append(value)
    return names, cells, classes


def _generator(seed=None):
    return random.Random(random.getrandbits(64) if seed is None else seed)


async def _run_inline(self, job, data, *args, timeout_s):
    return job(bytes(data), *args)


@contextlib.contextmanager
def seeded(seed):
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def patched(now):
    clocks = dict(zip(_CLOCKS, (now, now, lambda: now() + UNIX_OFFSET_S), strict=True))
    fakes = {getattr(time, name): clock for name, clock in clocks.items()} | {
        time: _Module(time, **clocks),
        random: _Module(random, Random=_generator),
        random.Random: _generator,
        secrets: _Module(secrets, token_hex=lambda size: random.randbytes(size).hex()),
    }
    numbers, kept = {}, []

    def number(thing):
        if (found := numbers.get(id(thing))) is None:
            found = numbers[id(thing)] = random.getrandbits(60)
            kept.append(thing)  # or another object would take its address, and so its number
        return found

    names, cells, classes = _scan()
    with pytest.MonkeyPatch.context() as patch:
        for module, name in names:
            patch.setattr(module, name, fakes[getattr(module, name)])
        for cell in cells:
            patch.setattr(cell, "cell_contents", fakes[cell.cell_contents])
        for hashed in classes:
            patch.setattr(hashed, "__hash__", number)
        patch.setattr(Worker, "run", _run_inline)
        yield
