"""Takes from Backstay's modules all that differs between runs: clocks, entropy and addresses.

The modules are scanned, so that a new one is covered without a word here.
"""

import contextlib
import importlib
import pkgutil
import random
import secrets
import time
from functools import cache

import msgspec
import pytest

from backstay.gateway.worker import Worker

UNIX_OFFSET_S = 1_800_000_000
_CLOCKS = ("monotonic", "perf_counter", "time", "time_ns")
_SOUGHT = {id(thing) for thing in (time, random, secrets, random.Random)}
_SOUGHT |= {id(getattr(time, clock)) for clock in _CLOCKS}
_PACKAGES = ("gateway", "policy", "sim", "engines", "wire", "records")
# Only these keep objects in sets, and they make none on import.
_HASHED = ("backstay.gateway.", "backstay.policy.", "backstay.sim.connection")


class _Module:
    def __init__(self, real, **changes):
        self.__dict__.update(vars(real), **changes)


def _timed_fields(thing):
    """A struct's fields that read a clock by default."""
    if not (isinstance(thing, type) and issubclass(thing, msgspec.Struct)):
        return {}
    defaults = zip(thing.__struct_fields__[::-1], thing.__struct_defaults__[::-1], strict=False)
    factories = {name: getattr(default, "factory", None) for name, default in defaults}
    return {name: factory for name, factory in factories.items() if id(factory) in _SOUGHT}


def _is_hashed_by_address(kind):
    if issubclass(kind, msgspec.Struct):
        return not kind.__struct_config__.eq
    return kind.__hash__ is object.__hash__


@cache
def _scan():
    """Each name that holds a clock or entropy, each cell that does, and each id-hashed class."""
    names, cells, classes = [], [], []
    for package in _PACKAGES:
        path = importlib.import_module(f"backstay.{package}").__path__
        for found in pkgutil.walk_packages(path, f"backstay.{package}."):
            module = importlib.import_module(found.name)
            for name, value in vars(module).items():
                if id(value) in _SOUGHT or _timed_fields(value):
                    names.append((module, name))
                if isinstance(value, type) and value.__module__ == found.name:
                    # A dataclass keeps its default factories in the closure of `__init__`.
                    closure = getattr(vars(value).get("__init__"), "__closure__", None) or ()
                    cells += [cell for cell in closure if id(cell.cell_contents) in _SOUGHT]
                    if found.name.startswith(_HASHED) and _is_hashed_by_address(value):
                        classes.append(value)
    return names, cells, classes


def _with_fake_clocks(struct, fakes):
    """A struct's defaults cannot be changed, so a subclass takes its place."""
    fields = [
        (name, float, msgspec.field(default_factory=fakes[clock]))
        for name, clock in _timed_fields(struct).items()
    ]
    return msgspec.defstruct(struct.__name__, fields, bases=(struct,))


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
    def unix():
        return now() + UNIX_OFFSET_S

    clocks = dict(zip(_CLOCKS, (now, now, unix, lambda: int(unix() * 1e9)), strict=True))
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
            if (real := getattr(module, name)) not in fakes:
                fakes[real] = _with_fake_clocks(real, fakes)
            patch.setattr(module, name, fakes[real])
        for cell in cells:
            patch.setattr(cell, "cell_contents", fakes[cell.cell_contents])
        for hashed in classes:
            patch.setattr(hashed, "__hash__", number)
        patch.setattr(Worker, "run", _run_inline)
        yield
