"""How often a job that spans a fleet should save its state, and the time that it loses anyway."""

import math

from msgspec import Struct


class CheckpointPlan(Struct):
    mtbf_s: float
    stall_s: float
    restart_s: float
    interval_s: float  # Daly's: the work between two checkpoints
    young_interval_s: float
    lost_fraction: float


def plan_checkpoint(mtbf_s: float, stall_s: float, restart_s: float = 0) -> CheckpointPlan:
    """Daly (2006), for failures that come at random."""
    young_s = math.sqrt(2 * stall_s * mtbf_s)
    ratio = stall_s / (2 * mtbf_s)
    daly_s = young_s * (1 + math.sqrt(ratio) / 3 + ratio / 9) - stall_s if ratio < 1 else mtbf_s
    lost = lost_fraction(daly_s, mtbf_s, stall_s, restart_s)
    return CheckpointPlan(mtbf_s, stall_s, restart_s, daly_s, young_s, lost)


def lost_fraction(interval_s: float, mtbf_s: float, stall_s: float, restart_s: float = 0) -> float:
    try:
        spent_s = (
            mtbf_s * math.exp(restart_s / mtbf_s) * math.expm1((interval_s + stall_s) / mtbf_s)
        )
    except OverflowError:
        return 1
    return 1 - interval_s / spent_s
