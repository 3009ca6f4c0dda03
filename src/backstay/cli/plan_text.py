"""Plans, as lines for people."""

from collections.abc import Iterator, Mapping

from backstay.cli.columns import columns
from backstay.planning.availability import Estimate
from backstay.planning.checkpoint import CheckpointPlan
from backstay.planning.fault_trace import TraceSummary
from backstay.planning.layout import ANY_MODEL
from backstay.planning.losses import Loss
from backstay.planning.spares import FleetPlan
from backstay.planning.tiers import ModelTiers, TiersReport
from backstay.planning.workload import WorkloadPlan

_VERDICTS = {True: "yes", False: "NO", None: "unknown"}


def tiers(
    report: TiersReport, estimates: Mapping[str, Estimate], trace: TraceSummary | None
) -> Iterator[str]:
    yield report.summary
    for model in report.models:
        name = "Every model" if model.name == ANY_MODEL else model.name
        yield ""
        yield (
            f"{name}: {model.replicas} replica(s); output tokens a second: capacity "
            f"{_tokens(model.capacity_tokens_per_second)}, load "
            f"{_tokens(model.load_tokens_per_second)}"
        )
        header = ["Loss", "Survives", "Weakest", "Left", "Short", "Add", f"{report.currency}/h"]
        rows = [[kind, *_loss(loss)] for kind, loss in model.losses.items()]
        yield from columns([[*header, "Where"], *rows], right={3, 4, 5, 6})
        if own := estimates.get(model.name):
            yield (
                f"Simulated availability: {own.availability:.4%} (95% interval {own.low:.4%} to "
                f"{own.high:.4%}), with {own.outages_per_year:,.2f} shortfalls a year."
            )
        elif report.failures or trace:
            yield "Availability cannot be simulated until capacity and load are known."
        yield _objective(model, own)
    if trace:
        yield ""
        yield (
            f"The trace has {trace.faults:,} faults on {trace.nodes:,} nodes in "
            f"{_span(trace.duration_s)}, and {trace.node_time_lost:.2%} of node time lost "
            f"({trace.node_time_down:.2%} with a node's overlapping faults counted once)."
        )
    if report.warnings:
        yield ""
        yield from (f"warning: {warning}" for warning in report.warnings)


def _loss(loss: Loss) -> list[str]:
    left = ("at least " if loss.survives is None else "") + _tokens(loss.left_tokens_per_second)
    short = _tokens(loss.shortfall_tokens_per_second)
    cells = [_VERDICTS[loss.survives], loss.weakest or "", left, short]
    if not (add := loss.add):
        return [*cells, "", "", ""]
    where = ", ".join(f"{count:,} in {name}" for name, count in add.where.items())
    cost = "unknown" if add.cost_per_hour is None else f"{add.cost_per_hour:,}"
    return [*cells, f"{add.replicas:,}", cost, f"{where or 'on new nodes'}, like {add.like}"]


def _objective(model: ModelTiers, estimate: Estimate | None) -> str:
    if model.target is None:
        return "No objective is stated; add one to `slos`, or give --target."
    start = f"The objective of {_percent(model.target)}"
    if model.needs != "none" and not model.survives[model.needs]:
        verdict = "is not known to" if model.survives[model.needs] is None else "does not"
        return f"{start} needs to survive a {model.needs}, and this layout {verdict}."
    if estimate and estimate.high < model.target:
        return f"{start} is above the simulated availability."
    return f"{start} is supported." if model.supported else f"{start} needs more capacity."


def capacity(fleet: FleetPlan | None, workload: WorkloadPlan | None) -> Iterator[str]:
    rows = []
    if fleet:
        enough = f"enough {_percent(fleet.confidence)} of the time"
        rows += [
            ("Time between failures", f"{_span(fleet.mtbf_s)}, over {fleet.gpus:,} GPUs"),
            ("Failures a year", f"{fleet.failures_per_year:,.1f}"),
            ("In repair", f"{fleet.mean_in_repair:,.2f} on average, for {_span(fleet.repair_s)}"),
            ("Spares", f"{fleet.spares:,}, {enough}"),
        ]
    if workload:
        within = f"of first tokens within {_span(workload.first_token_s)}"
        replicas = workload.replicas or "no number is enough; prompts take too long to read"
        rows += [
            ("Requests", f"{workload.requests:,}"),
            ("Peak load", f"{_tokens(workload.peak_tokens_per_second)} output tokens a second"),
            ("Objective", f"{_percent(workload.target)} {within}"),
            ("Replicas", str(replicas)),
            ("On time", f"{workload.on_time:.2%} (simulated)"),
        ]
    return columns(rows)


def checkpoint(plan: CheckpointPlan) -> Iterator[str]:
    interval = (
        f"{plan.interval_s:,.0f} s of work (Young's estimate: {plan.young_interval_s:,.0f} s)"
    )
    return columns(
        [
            ("Time between failures", _span(plan.mtbf_s)),
            ("Checkpoint after", interval),
            ("Time lost", f"{plan.lost_fraction:.1%}"),
        ]
    )


def _tokens(rate: float | None) -> str:
    return "unknown" if rate is None else f"{round(rate, 2):,.14g}"


def _percent(share: float) -> str:
    return f"{share * 100:.10g}%"


def _span(seconds: float) -> str:
    for unit, unit_s, from_s in (("days", 86400, 3 * 86400), ("h", 3600, 3600), ("min", 60, 120)):
        if seconds >= from_s:
            return f"{round(seconds / unit_s, 2):,.10g} {unit}"
    return f"{seconds:.3g} s"
