"""How often a fleet of GPUs fails, and the spares that cover those away for repair."""

import math
from statistics import NormalDist

from msgspec import Struct

YEAR_S = 365 * 86400
_EXACT_UP_TO = 10_000  # in repair at once


class FleetPlan(Struct):
    gpus: int
    mtbf_s: float
    failures_per_year: float
    repair_s: float
    mean_in_repair: float
    confidence: float
    spares: int  # each stands in for what one failure takes out: a GPU, or its whole node


def plan_fleet(gpus: int, gpu_mtbf_s: float, repair_s: float, confidence: float) -> FleetPlan:
    """The number in repair is Poisson, however repair times are spread (Palm's theorem)."""
    mtbf_s = gpu_mtbf_s / gpus
    mean = repair_s / mtbf_s
    spares = poisson_quantile(mean, confidence)
    return FleetPlan(gpus, mtbf_s, YEAR_S / mtbf_s, repair_s, mean, confidence, spares)


def poisson_quantile(mean: float, share: float) -> int:
    if mean > _EXACT_UP_TO:
        z = NormalDist().inv_cdf(share)
        return math.ceil(mean + z * math.sqrt(mean) + (z * z - 1) / 6 - 0.5)  # Cornish-Fisher
    # From the top down, since a sum that nears 1 would lose the tail to rounding.
    tail = 0.0
    for count in range(int(mean + 12 * math.sqrt(mean)) + 40, 0, -1):
        tail += math.exp(count * math.log(mean) - mean - math.lgamma(count + 1))
        if tail > 1 - share:
            return count
    return 0
