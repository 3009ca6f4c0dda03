"""Measure the CPU and memory that Backstay and its peers spend on the same load."""

import argparse
import asyncio
import dataclasses
import json
import resource
import sys
from collections.abc import Callable, Collection
from pathlib import Path

import uvloop

from benchmarks.cost import gateways, processes
from benchmarks.cost.report import Report, markdown, this_machine
from benchmarks.cost.runs import run_all
from benchmarks.cost.scenarios import SCENARIOS
from benchmarks.cost.summary import summarise

OPEN_FILES = 8192


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        asked = {name.strip() for name in text.split(",")}
        if unknown := asked.difference(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(known)}")
        return [name for name in known if name in asked]

    return parse


def _from_1_to(limit: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not 1 <= int(text) <= limit:
            raise argparse.ArgumentTypeError(f"write a whole number from 1 to {limit}")
        return int(text)

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cost",
        description=f"{__doc__} Exits 1 if a run had errors or a target is not met.",
        epilog="Example: python -m benchmarks.cost --only backstay,smg --scenarios 1kb --runs 1",
    )
    add = parser.add_argument
    add("--runs", type=_from_1_to(100), help="interleaved runs (default: 5)")
    add("--only", type=_some_of(gateways.LAUNCHES), help=f"of {','.join(gateways.LAUNCHES)}")
    add("--scenarios", type=_some_of(SCENARIOS), help=f"of {','.join(SCENARIOS)}")
    add("--window", type=_from_1_to(30), help="seconds measured in each scenario (default: 2)")
    add("--quick", action="store_true", help="one run with windows of 1 s")
    add("--json", action="store_true", help="print JSON, with every run's readings")
    add("--save-json", type=Path, metavar="FILE", help="write that JSON to a file as well")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("this benchmark reads Linux's process clocks: run it on Linux")
    if args.save_json and (args.save_json.is_dir() or not args.save_json.parent.is_dir()):
        parser.error("give --save-json a file in a folder that exists")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < OPEN_FILES:
        parser.error(f"1,000 streams need {OPEN_FILES} open files: raise `ulimit -Hn` from {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES), hard))

    names = args.only or list(gateways.LAUNCHES)
    programs = {name: path for name in names if (path := gateways.program(name))}
    missing = [gateways.how_to_install(name) for name in names if name not in programs]
    for line in missing:
        print(line, file=sys.stderr)
    if not programs or (missing and args.only):
        return 2

    versions = {name: gateways.version(name, path) for name, path in programs.items()}
    core = processes.claim_cores()
    machine = this_machine(pinned=core is not None)
    count = args.runs or (1 if args.quick else 5)
    window_s = args.window or (1 if args.quick else 2)
    runs = uvloop.run(run_all(programs, args.scenarios or list(SCENARIOS), count, window_s, core))

    report = Report(machine, versions, missing, window_s, summarise(runs), runs)
    as_json = json.dumps(dataclasses.asdict(report), indent=2)
    print(as_json if args.json else markdown(report))
    if args.save_json:
        args.save_json.write_text(as_json + "\n")
    errors = any(each.errors for run in runs for found in run.values() for each in found.values())
    return int(errors or any(goal.status != "met" for goal in report.summary.goals))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (KeyboardInterrupt, asyncio.CancelledError):
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
