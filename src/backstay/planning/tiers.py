"""The tier that each model's layout meets, against the tier that its objective needs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from backstay.config.planning import FailureKind
from backstay.config.schema import Config
from backstay.planning.layout import ANY_MODEL, KINDS, Layout, Member
from backstay.planning.losses import Loss, worst_loss
from backstay.records.problem import Problem
from backstay.records.status import DomainKind

Tier = Literal["none", "node", "zone", "region"]
_TIERS: tuple[Tier, ...] = ("none", *KINDS)
_NINES: dict[Tier, float] = {"region": 0.9999, "zone": 0.999, "node": 0.99}


class FailureRate(Struct, frozen=True):
    kind: FailureKind
    mtbf_s: float
    repair_s: float


class ModelTiers(Struct):
    name: str
    tier: Tier | None  # the widest loss that it is known to survive
    survives: dict[DomainKind, bool | None]
    load_tokens_per_second: float | None
    capacity_tokens_per_second: float | None
    replicas: int
    losses: dict[DomainKind, Loss]
    target: float | None
    needs: Tier
    supported: bool | None
    members: list[Member] = []  # only where they were asked for


class TiersReport(Struct):
    """Null is unknown."""

    tier: Tier | None
    survives: dict[DomainKind, bool | None]
    supported: bool | None  # whether the layout supports every objective
    summary: str
    warnings: list[str]
    models: list[ModelTiers]
    currency: str
    failures: list[FailureRate]


def tier_needed(target: float | None) -> Tier:
    return next((tier for tier, least in _NINES.items() if (target or 0) >= least), "none")


def given_loads(texts: Sequence[str], layout: Layout) -> dict[str, float]:
    """Each text is `TOKENS_PER_SECOND`, for every model, or `MODEL=TOKENS_PER_SECOND`."""
    loads: dict[str, float] = {}
    for text in sorted(texts, key=lambda text: "=" in text):
        model, _, number = text.rpartition("=")
        try:
            load = float(number)
        except ValueError:
            load = 0
        if not 0 < load <= 1e12:
            mend = "write output tokens a second, such as 4000 or my-model=4000"
            raise Problem(f"--load: {text[:80]!r} is not a positive number; {mend}")
        if model and model not in layout.models:
            known = ", ".join(list(layout.models)[:10])
            mend = "list it in their `models`" if known == ANY_MODEL else f"use one of: {known}"
            raise Problem(f"--load: no replica serves {model[:80]!r}; {mend}")
        loads |= dict.fromkeys([model] if model else layout.models, load)
    return loads


def report(
    config: Config,
    layout: Layout,
    loads: Mapping[str, float],
    warnings: list[str],
    target: float | None = None,
) -> TiersReport:
    """`target` stands in for the config's objectives."""
    models = [
        _model(name, members, loads.get(name), target or _target(config, layout, name))
        for name, members in layout.models.items()
    ]
    survives = {kind: _all(model.survives[kind] for model in models) for kind in KINDS}
    return TiersReport(
        tier=_tier(survives),
        survives=survives,
        supported=_all(model.supported for model in models),
        summary=_summary(models, survives),
        warnings=warnings,
        models=models,
        currency=config.costs.currency,
        failures=[FailureRate(f.kind, f.mtbf, f.repair) for f in config.planning.failures],
    )


def _target(config: Config, layout: Layout, model: str) -> float | None:
    return max(
        (
            slo.target
            for slo in config.slos
            if slo.kind == "completion"
            and (not slo.model or model in (ANY_MODEL, layout.parents.get(slo.model, slo.model)))
        ),
        default=None,
    )


def _model(
    name: str, members: list[Member], load: float | None, target: float | None
) -> ModelTiers:
    losses = {kind: worst_loss(members, kind, load) for kind in KINDS}
    survives = {kind: loss.survives for kind, loss in losses.items()}
    capacity = float(sum(m.capacity for m in members)) if all(m.is_known for m in members) else None
    needs = tier_needed(target)
    if needs != "none":
        supported = survives[needs]
    else:
        supported = target is None or load is None or capacity is None or capacity >= load
    return ModelTiers(
        name,
        _tier(survives),
        survives,
        load,
        capacity,
        len(members),
        losses,
        target,
        needs,
        supported,
    )


def _all(verdicts: Iterable[bool | None]) -> bool | None:
    found = set(verdicts)
    return False if False in found else None if None in found else True


def _tier(survives: Mapping[DomainKind, bool | None]) -> Tier | None:
    if survives["node"] is None:
        return None
    return _TIERS[sum(bool(survives[kind]) for kind in KINDS)]


def _summary(models: list[ModelTiers], survives: Mapping[DomainKind, bool | None]) -> str:
    kind = next((kind for kind in KINDS if not survives[kind]), None)
    if kind is None:
        return "The fleet survives the loss of any node, zone or region."
    met = _TIERS[KINDS.index(kind)]
    model = next(model for model in models if model.survives[kind] is survives[kind])
    loss = model.losses[kind]
    whose = "" if len(models) == 1 else f" for {model.name}"
    if survives[kind] is None:
        missing = "load" if model.load_tokens_per_second is None else "capacity"
        cause = f"since {missing}{whose} has not been measured or given"
        if met == "none":
            return f"Whether the fleet survives the loss of a node is unknown, {cause}."
        return f"The fleet survives the loss of any {met}; that of a {kind} is unknown, {cause}."
    if loss.weakest is None:
        return f"The fleet has no replica to count on{whose}."
    left = "no replica"
    if loss.left_tokens_per_second:
        left = f"it {loss.shortfall_tokens_per_second:,.10g} tokens a second short"
    start = "does not survive the loss of" if met == "none" else f"survives any {met}, but not"
    return f"The fleet {start} {kind} {loss.weakest}, which leaves {left}{whose}."
