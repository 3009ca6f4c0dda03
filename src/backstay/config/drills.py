"""The config's `drills` section."""

from typing import Literal

from backstay.config.section import Section
from backstay.config.values import Seconds

DrillName = Literal[
    "pasted-manual",
    "long-prompts",
    "greedy-user",
    "replica-kill",
    "replica-hang",
    "replica-slow",
    "wrong-answers",
    "node-loss",
    "zone-loss",
    "region-loss",
    "overload",
    "rolling-upgrade",
]


class OneDrill(Section):
    recover_within: Seconds
    """In place of `drills.recover_within`."""


class Drills(Section):
    allow: bool = False
    """Let `backstay drill --staging` inject faults into this gateway. Not for production."""
    recover_within: Seconds = 60
    """A drill fails if callers still feel its fault after this long."""
    each: dict[DrillName, OneDrill] = {}
