"""How a reload went."""

from msgspec import Struct


class Reloaded(Struct):
    changes: list[str] = []  # the keys that differ, without their values
    warnings: list[str] = []  # of weak settings in the new config
    problem: str = ""  # why the old config is still in use
