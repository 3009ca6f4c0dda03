"""How many replicas a model's demand would fill."""

import math
from collections.abc import Sequence
from statistics import fmean

from backstay.records.status import ModelDemand, ReplicaStatus

_ROUNDING = 1e-9


def desired_replicas(
    models: Sequence[ModelDemand], replicas: Sequence[ReplicaStatus], utilization: float
) -> dict[str, int]:
    """By model. A LoRA adapter's demand counts for its base, whose replicas it runs on."""
    names = {model.name for model in models}
    return {
        base.name: _desired(
            base, [m for m in models if base.name in (m.name, m.parent)], replicas, utilization
        )
        for base in models
        if base.parent not in names - {base.name}
    }


def _desired(
    base: ModelDemand,
    family: list[ModelDemand],
    replicas: Sequence[ReplicaStatus],
    utilization: float,
) -> int:
    ready = [replica for replica in replicas if replica.name in base.ready]
    if not ready:
        return base.replicas  # its requests are refused, so their absence is no reason to shrink
    slots = sum(model.wanted_slots for model in family)
    filled = slots / fmean(replica.max_concurrency for replica in ready)
    if rooms := [replica.max_batch_tokens for replica in ready if replica.max_batch_tokens]:
        filled = max(filled, sum(model.wanted_tokens for model in family) / fmean(rooms))
    return max(1, math.ceil(filled / utilization - _ROUNDING))
