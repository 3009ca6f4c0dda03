"""`backstay drill`: inject faults into a simulated copy of the fleet."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backstay.cli.columns import columns
from backstay.cli.operating import AsJson, Folder, failures_reported
from backstay.records.problem import Problem

if TYPE_CHECKING:
    from backstay.config.drills import DrillName
    from backstay.config.schema import Config
    from backstay.records.drill import DrillResult

EXAMPLE = "Example: backstay drill replica-kill zone-loss --config backstay.yaml --junit drills.xml"
_VERDICTS = {True: "passed", False: "FAILED", None: "does not apply"}


def register(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(drill)


def drill(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="The drills to run.", show_default="all"),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="The config to copy. - reads stdin."),
    ] = None,
    recover_within: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Fail if callers feel a fault for longer.",
            show_default="the config's, else 60s",
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=256,
            help="Answers running at once, to test the room left after a failure.",
            show_default="a light load",
        ),
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Also write JUnit XML.")
    ] = None,
    state: Folder = None,
    record: Annotated[bool, typer.Option(help="Keep the results in the state folder.")] = True,
    as_list: Annotated[bool, typer.Option("--list", help="List the drills, and stop.")] = False,
    as_json: AsJson = False,
) -> None:
    """Inject faults into a simulated copy of your fleet, and exit 1 if callers were let down."""
    import msgspec

    from backstay.config.load import load_config
    from backstay.config.values import parse_duration
    from backstay.drills.junit import junit_xml
    from backstay.drills.runner import DRILLS

    if as_list:
        rows = [(name, own.fault, own.protection) for name, own in DRILLS.items()]
        listed = [dict(zip(("name", "fault", "protection"), row, strict=True)) for row in rows]
        table = "\n".join(columns([("Drill", "Fault", "Protection"), *rows]))
        typer.echo(msgspec.json.format(msgspec.json.encode(listed)) if as_json else table)
        return
    with failures_reported(as_json):
        known: dict[str, DrillName] = {name: name for name in DRILLS}
        if unknown := [name for name in names or () if name not in known]:
            raise Problem(f"there is no drill {unknown[0]!r}; choose from {', '.join(known)}")
        if config is None:
            raise Problem("a drill copies your fleet from its config; name that with --config")
        try:
            limit_s = None if recover_within is None else parse_duration(recover_within)
        except ValueError as error:
            raise Problem(f"--recover-within: {error}") from None
        loaded = load_config(config, state=state)
        if junit:
            _write(junit, b"")  # so that a bad path is told before the wait
        chosen = [known[name] for name in dict.fromkeys(names or known)]
        results = _run(chosen, loaded, limit_s, concurrency, record=record)
        if junit:
            _write(junit, junit_xml(results, must_apply=bool(names)))
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(results)))
    else:
        typer.echo("\n".join(_lines(results)))
    # Whoever names a drill expects it to run.
    if any(result.passed is False or (names and not result.passed) for result in results):
        raise typer.Exit(1)


def _run(
    names: "list[DrillName]",
    config: "Config",
    limit_s: float | None,
    load: int | None,
    *,
    record: bool,
) -> "list[DrillResult]":
    import contextlib
    import logging
    import resource

    import uvloop
    from rich.console import Console

    from backstay.drills.runner import run_drill
    from backstay.ledger import drills
    from backstay.ledger.store import open_ledger
    from backstay.storage.state import StateFolder

    logging.getLogger("backstay").setLevel(logging.ERROR)  # its warnings are the drill's own doing
    with contextlib.suppress(ValueError, OSError):  # both ends of every connection are here
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    results = []
    with contextlib.ExitStack() as stack:
        ledger = None
        if record:
            try:
                config.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise Problem(
                    f"cannot use the state folder {config.state} ({error.strerror}); "
                    "choose another with --state, or pass --no-record"
                ) from None
            ledger = stack.enter_context(contextlib.closing(open_ledger(StateFolder(config.state))))
        progress = stack.enter_context(Console(stderr=True).status("", refresh_per_second=4))
        for number, name in enumerate(names, 1):
            progress.update(f"{name} ({number} of {len(names)})")
            results.append(uvloop.run(run_drill(name, config, recover_within_s=limit_s, load=load)))
            if ledger is not None:
                with ledger.writing() as connection:
                    drills.store(connection, results[-1])
    return results


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise Problem(f"--junit: cannot write {path} ({error.strerror}); choose another") from None


def _lines(results: "list[DrillResult]") -> Iterator[str]:
    from backstay.config.faults import printable

    rows = [["Drill (simulated)", "Result", "Answers", "Lost", "Detect", "Recover"]]
    for result in results:
        counts = (
            "-" if result.passed is None else str(n) for n in (result.answers, result.answers_lost)
        )
        times = ("-" if s is None else f"{s:.2f} s" for s in (result.detect_s, result.recover_s))
        rows.append([result.name, _VERDICTS[result.passed], *counts, *times])
    yield from columns(rows, right=range(2, 6))
    yield ""
    for result in results:
        yield printable(f"{result.name}: {result.summary}")
        yield from (printable(f"  FAILED: {failure}") for failure in result.failures)
