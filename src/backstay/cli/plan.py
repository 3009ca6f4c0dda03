"""`backstay plan`: what a deployment survives, and what it needs."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from backstay.cli.operating import Admin, AsJson, State, failures_reported
from backstay.records.problem import Problem

if TYPE_CHECKING:
    from backstay.planning.availability import Estimate
    from backstay.planning.fault_trace import FaultTrace
    from backstay.planning.tiers import FailureRate, TiersReport

TIERS_EXAMPLE = "Example: backstay plan tiers --config examples/tiers.yaml --load 4000"
CAPACITY_EXAMPLE = "Example: backstay plan capacity --gpus 16384 --gpu-mtbf 50000h --repair 20h"
CHECKPOINT_EXAMPLE = "Example: backstay plan checkpoint --gpus 16384 --gpu-mtbf 50000h --stall 60s"


def _text(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, readable=False)


Gpus = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=10**9, help="The GPUs in the fleet.")
]
GpuMtbf = Annotated[str | None, _text("DURATION", "One GPU's mean time between failures.")]
PerYear = Annotated[
    str | None, _text("SHARE", "The share of GPUs that fail in a year, in place of --gpu-mtbf.")
]


def register(app: typer.Typer) -> None:
    plan = typer.Typer(
        help="What a deployment survives, and what it needs.",
        epilog=TIERS_EXAMPLE,
        no_args_is_help=True,
    )
    plan.command(epilog=TIERS_EXAMPLE)(tiers)
    plan.command(epilog=CAPACITY_EXAMPLE)(capacity)
    plan.command(epilog=CHECKPOINT_EXAMPLE)(checkpoint)
    app.add_typer(plan, name="plan")


def tiers(
    *,
    config: Annotated[
        Path | None, _text("FILE", "Plan from this config. Without it, ask the running fleet.")
    ] = None,
    load: Annotated[
        list[str] | None,
        _text(
            "[MODEL=]TOKENS_PER_SECOND",
            "Peak output tokens a second, for each model or for one. Measured if it runs.",
        ),
    ] = None,
    target: Annotated[
        str | None, _text("SHARE", "The objective, such as 99.9%, in place of the config's.")
    ] = None,
    failure: Annotated[
        list[str] | None,
        _text("KIND:MTBF:REPAIR", "Such as node:240d:20h. These replace planning.failures."),
    ] = None,
    fault_trace: Annotated[
        Path | None, _text("FILE", "Replay these faults, in place of the nodes' stated rates.")
    ] = None,
    trace_nodes: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=10**7, help="The trace's nodes, with those that never failed."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The simulation's seed.")] = 0,
    as_json: AsJson = False,
    admin: Admin = None,
    state: State = None,
) -> None:
    """Does each model survive its worst node, zone and region?

    Exits 1 if an objective promises more than the layout is known to support.
    """
    import msgspec

    from backstay.cli import plan_text
    from backstay.planning.fault_trace import read_fault_trace, summarise

    with failures_reported(as_json):
        if config and admin:
            raise Problem("--config and --admin each name a fleet; give one of them")
        if trace_nodes and not fault_trace:
            raise Problem("--trace-nodes describes a trace; name it with --fault-trace")
        share = _share("--target", target) if target is not None else None
        rates = [_rate(text) for text in failure or ()]
        trace = read_fault_trace(fault_trace, trace_nodes) if fault_trace else None
        if config:
            report = _from_config(config, state, load or [], share)
        else:
            from backstay.runtime.tiers_client import TiersPort

            report = TiersPort(admin, state).tiers(load or [], share)
        report.failures = [r for r in rates or report.failures if not (trace and r.kind == "node")]
        estimates = _estimates(report, trace, seed)
    if trace and not trace_nodes:
        report.warnings.append(
            "nodes that never failed are not in the trace, so its rates may be too high; "
            "say how many were watched with --trace-nodes"
        )
    summary = summarise(trace) if trace else None
    whole = msgspec.to_builtins(report) | {"fault_trace": summary}
    for model in whole["models"]:
        model["availability"] = estimates.get(model["name"])
    _show(whole, plan_text.tiers(report, estimates, summary), as_json)
    if not report.supported:
        raise typer.Exit(1)


def _from_config(
    path: Path, state: Path | None, loads: list[str], target: float | None
) -> "TiersReport":
    from backstay.config.load import load_config
    from backstay.planning import cautions, tiers
    from backstay.planning.layout import layout_of

    config = load_config(path)
    layout = layout_of(config)
    given = tiers.given_loads(loads, layout)
    if not given:
        raise Problem("a config does not say the load; give --load, in output tokens a second")
    drilled_s = _last_drilled_s(state or config.state)
    warnings = cautions.cautions(config, layout, drilled_s, time.time())
    report = tiers.report(config, layout, given, warnings, target)
    for model in report.models:
        model.members = layout.models[model.name]
    return report


def _last_drilled_s(folder: Path) -> float | None:
    from backstay.ledger.store import ledger_in
    from backstay.planning.cautions import last_failover_drill_s

    try:
        with ledger_in(folder) as database, database.reading() as connection:
            return last_failover_drill_s(connection)
    except (Problem, OSError):
        return None  # a layout is often planned before it has a ledger


def _estimates(
    report: "TiersReport", trace: "FaultTrace | None", seed: int
) -> dict[str, "Estimate"]:
    """An estimate that is surely under the objective marks the report as not supported."""
    from rich.console import Console

    from backstay.planning.availability import estimate

    found: dict[str, Estimate] = {}
    if not (report.failures or trace):
        return found
    with Console(stderr=True).status("Simulating failures"):
        for model in report.models:
            load = model.load_tokens_per_second
            if load is None or model.capacity_tokens_per_second is None:
                continue
            own = found[model.name] = estimate(model.members, load, report.failures, trace, seed)
            if model.target and own.high < model.target:
                model.supported = report.supported = False
    return found


def capacity(
    *,
    gpus: Gpus = None,
    gpu_mtbf: GpuMtbf = None,
    annual_failure_rate: PerYear = None,
    repair: Annotated[str, _text("DURATION", "The mean time to repair a failure.")] = "24h",
    confidence: Annotated[
        str, _text("SHARE", "The share of time in which the spares must be enough.")
    ] = "99%",
    trace: Annotated[Path | None, _text("FILE", "A workload, as `replay` reads it.")] = None,
    first_token: Annotated[
        str | None, _text("DURATION", "The longest good wait for a first token.")
    ] = None,
    target: Annotated[str, _text("SHARE", "The share of requests that must meet it.")] = "99%",
    slots: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=65_536, help="The requests a replica runs at once."),
    ] = None,
    prefill: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10**9, help="The prompt tokens it reads a second."),
    ] = None,
    token_gap: Annotated[
        str | None, _text("DURATION", "Its time between one answer's tokens, when full.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """How often a fleet fails, the spares it needs, and the replicas that a trace needs.

    Exits 1 if no number of replicas meets the objective.
    """
    import msgspec
    from rich.console import Console

    from backstay.cli import plan_text
    from backstay.planning.spares import plan_fleet
    from backstay.planning.workload import Speed, plan_workload
    from backstay.sim.traces import read_trace

    fleet = workload = None
    if gpus or gpu_mtbf or annual_failure_rate:
        count, mtbf_s = _fleet(gpus, gpu_mtbf, annual_failure_rate)
        repair_s, share = _duration("--repair", repair), _share("--confidence", confidence)
        fleet = plan_fleet(count, mtbf_s, repair_s, share)
    if trace or first_token or slots or prefill or token_gap:
        if not (trace and first_token and slots and prefill and token_gap):
            raise Problem(
                "replicas are counted from a trace, an objective and one replica's speed; "
                "give all of --trace, --first-token, --slots, --prefill and --token-gap"
            )
        speed = Speed(slots, prefill, _duration("--token-gap", token_gap))
        objective = _duration("--first-token", first_token), _share("--target", target)
        with Console(stderr=True).status("Simulating the trace"):
            workload = plan_workload(read_trace(trace).requests, speed, *objective)
    if not (fleet or workload):
        raise Problem("there is nothing to plan; give --gpus and --gpu-mtbf, or --trace")
    whole = {
        k: v for plan in (fleet, workload) if plan for k, v in msgspec.to_builtins(plan).items()
    }
    _show(whole, plan_text.capacity(fleet, workload), as_json)
    if workload and workload.replicas is None:
        raise typer.Exit(1)


def checkpoint(
    *,
    gpus: Gpus = None,
    gpu_mtbf: GpuMtbf = None,
    annual_failure_rate: PerYear = None,
    mtbf: Annotated[
        str | None, _text("DURATION", "The whole job's time between failures, in place of those.")
    ] = None,
    stall: Annotated[str, _text("DURATION", "How long a checkpoint stops the job.")],
    restart: Annotated[
        str | None, _text("DURATION", "How long it takes to start again after a failure.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """The best interval between checkpoints, and the time lost."""
    from backstay.cli import plan_text
    from backstay.planning.checkpoint import plan_checkpoint

    if mtbf is None:
        count, gpu_mtbf_s = _fleet(gpus, gpu_mtbf, annual_failure_rate)
        mtbf_s = gpu_mtbf_s / count
    elif gpus or gpu_mtbf or annual_failure_rate:
        raise Problem("--mtbf is the whole job's; leave out --gpus and the GPU's rate, or --mtbf")
    else:
        mtbf_s = _duration("--mtbf", mtbf)
    restart_s = _duration("--restart", restart) if restart else 0
    plan = plan_checkpoint(mtbf_s, _duration("--stall", stall), restart_s)
    _show(plan, plan_text.checkpoint(plan), as_json)


def _fleet(gpus: int | None, gpu_mtbf: str | None, per_year: str | None) -> tuple[int, float]:
    from backstay.planning.spares import YEAR_S

    if gpus and gpu_mtbf and not per_year:
        return gpus, _duration("--gpu-mtbf", gpu_mtbf)
    if gpus and per_year and not gpu_mtbf:
        return gpus, YEAR_S / _share("--annual-failure-rate", per_year)
    raise Problem("give --gpus, and one of --gpu-mtbf 50000h and --annual-failure-rate 2%")


def _rate(text: str) -> "FailureRate":
    from backstay.config.planning import FailureKind
    from backstay.planning.tiers import FailureRate

    kind, *times = text.split(":")
    kinds = {name: name for name in get_args(FailureKind)}
    if kind not in kinds or len(times) != 2:
        mend = f"write KIND:MTBF:REPAIR, such as node:240d:20h, with one of {', '.join(kinds)}"
        raise Problem(f"--failure: {mend}")
    return FailureRate(kinds[kind], *(_duration("--failure", time) for time in times))


def _duration(flag: str, text: str) -> float:
    from backstay.config.values import parse_duration

    if (seconds := _parsed(flag, parse_duration, text)) < 1e-6:
        raise Problem(f"{flag}: this is too short; write at least 0.001ms")
    return seconds


def _share(flag: str, text: str) -> float:
    from backstay.config.slo import parse_target

    return _parsed(flag, parse_target, text)


def _parsed(flag: str, parse: Callable[[str], float], text: str) -> float:
    try:
        return parse(text)
    except ValueError as error:
        raise Problem(f"{flag}: {error}") from None


def _show(value: object, lines: Iterable[str], as_json: bool) -> None:
    import msgspec

    from backstay.config.faults import printable

    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(value)).decode())
    else:
        typer.echo("\n".join(map(printable, lines)))
