"""The results as Markdown, with the machine that they came from."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.cost.runs import Run
from benchmarks.cost.scenarios import SCENARIOS
from benchmarks.cost.summary import Figure, Summary

_LABELS = {
    "backstay": "Backstay, gateway process",
    "backstay-total": "Backstay, all processes",
    "backstay-isolation": "Backstay with isolation, gateway process",
    "litellm": "LiteLLM",
}


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int | None
    memory_gb: float
    system: str
    python: str
    pinned: bool
    load_average_at_start: float


def this_machine(*, pinned: bool) -> Machine:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return Machine(
        cpu=model[1] if model else platform.machine(),
        cores=os.cpu_count(),
        memory_gb=round(psutil.virtual_memory().total / 1e9, 1),
        system=f"{platform.system()} {platform.release()}",
        python=platform.python_version(),
        pinned=pinned,
        load_average_at_start=round(os.getloadavg()[0], 2),
    )


@dataclass(frozen=True)
class Report:
    machine: Machine
    versions: dict[str, str]
    missing: list[str]
    window_s: float
    summary: Summary
    runs: list[Run]


def _cell(figure: Figure, *, ratio: bool = False) -> str:
    if figure.median is None:
        return "failed"
    digits = 2 if ratio else 1 if figure.median < 100 else 0
    text = f"{figure.median:,.{digits}f}{'x' if ratio else ''}"
    if figure.counted > 1:
        text += f" ({figure.low:,.{digits}f} to {figure.high:,.{digits}f})"
    if figure.counted < figure.runs:
        text += f", {figure.runs - figure.counted} of {figure.runs} runs failed"
    if figure.behind:
        text += f", behind in {figure.behind}"
    return text


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])


def _figures(corner: str, rows: dict[str, dict[str, Figure]], *, ratio: bool) -> str:
    titles = [SCENARIOS[key].title for key in next(iter(rows.values()))]
    lines = [
        [_LABELS.get(row, row), *(_cell(figure, ratio=ratio) for figure in figures.values())]
        for row, figures in rows.items()
    ]
    return _table([corner, *titles], lines)


def _goals(summary: Summary) -> str:
    lines = []
    for goal in summary.goals:
        ratio = goal.scenario != "memory"
        limit = f"{goal.at_most}x" if ratio else f"{goal.at_most:.0f}"
        title = SCENARIOS[goal.scenario].title
        lines.append([title, _cell(goal.figure, ratio=ratio), limit, goal.status])
    return _table(["Target for the gateway process", "Measured", "At most", "Status"], lines)


def _notes(report: Report) -> list[str]:
    notes = [f"{line}." for line in report.missing]
    for name, scenarios in report.runs[0].items():
        for key in scenarios:
            found = [run[name][key] for run in report.runs]
            notes += [
                f"{name}, {key}, run {number} is not counted; errors: {each.errors}. "
                + "; ".join(f"`{fault.replace('`', '')}`" for fault in each.faults)
                for number, each in enumerate(found, 1)
                if each.errors
            ]
            if late := [each for each in found if each.behind and not each.errors]:
                served = min(each.served_share or 0 for each in late)
                busy = max(each.load_core_share or 0 for each in late)
                notes.append(
                    f"{name}, {key} fell behind: it served as little as {served:.0%} of the load, "
                    f"while replicas and callers used at most {busy:.0%} of a core."
                )
    return notes


def markdown(report: Report) -> str:
    machine, summary = report.machine, report.summary
    pinning = "The gateway had one core, and the load another" if machine.pinned else "Not pinned"
    versions = ", ".join(
        f"{name} {version}"
        for name, version in report.versions.items()
        if name != "backstay-isolation" or "backstay" not in report.versions
    )
    parts = [
        f"CPU time and resident memory against mock replicas: median and range. "
        f"Interleaved runs: {len(report.runs)}, with windows of {report.window_s:g} s.",
        _figures("Gateway", summary.figures, ratio=False),
    ]
    if summary.ratios:
        against = " and ".join(summary.routers)
        against = f"the cheaper of {against}" if len(summary.routers) > 1 else against
        parts.append(_figures(f"Over {against}, in the same run", summary.ratios, ratio=True))
    if summary.goals:
        parts.append(_goals(summary))
    if notes := _notes(report):
        parts.append("\n".join(f"- {note}" for note in notes))
    parts.append(
        f"{machine.cpu}, {machine.cores} cores, {machine.memory_gb} GB, {machine.system}, "
        f"Python {machine.python}; load average {machine.load_average_at_start} at the start. "
        f"{pinning}. Versions: {versions}."
    )
    return "\n\n".join(parts)
