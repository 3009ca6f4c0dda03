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


class Drills(Section):
    recover_within: Seconds = 60
    """A drill fails if callers still feel its fault after this long."""
    recover_within_by_drill: dict[DrillName, Seconds] = {}
    """A time for each drill that is named, in place of `recover_within`."""
