"""`backstay drill`: inject faults into a simulated copy of the fleet, or a staging one."""

from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backstay.cli.columns import columns
from backstay.cli.operating import Admin, AsJson, Folder, failures_reported
from backstay.records.problem import Problem

if TYPE_CHECKING:
    from backstay.config.drills import DrillName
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
    staging: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Drill this running gateway instead. BACKSTAY_DRILL_KEY is a tenant's key.",
        ),
    ] = None,
    admin: Admin = None,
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

    from backstay.cli.drill_staging import staging_at
    from backstay.config.load import load_config
    from backstay.config.values import parse_duration
    from backstay.drills.junit import junit_xml
    from backstay.drills.runner import DRILLS, run_drill
    from backstay.drills.staging import run_on_staging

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
        if admin and not staging:
            raise Problem("--admin is for a running gateway; give its URL with --staging")
        if config is None and not staging:
            raise Problem("a drill copies your fleet from its config; name that with --config")
        try:
            limit_s = None if recover_within is None else parse_duration(recover_within)
        except ValueError as error:
            raise Problem(f"--recover-within: {error}") from None
        # A config needs a replica. Without a file only its defaults are read.
        loaded = load_config(
            config, replicas=[] if config else ["http://unused.invalid"], state=state
        )
        target = staging_at(staging, admin, loaded.state if config else state) if staging else None

        async def play(name: "DrillName") -> "DrillResult":
            own_s = limit_s or loaded.drills.each.get(name, loaded.drills).recover_within
            if target:
                return await run_on_staging(name, target, own_s, concurrency)
            return await run_drill(name, loaded, recover_within_s=own_s, load=concurrency)

        if junit:
            _write(junit, b"")  # so that a bad path is told before the wait
        chosen = [known[name] for name in dict.fromkeys(names or known)]
        results = _run(chosen, play, loaded.state if record else None)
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
    play: "Callable[[DrillName], Coroutine[Any, Any, DrillResult]]",
    state: Path | None,
) -> "list[DrillResult]":
    import contextlib
    import logging
    import resource

    import uvloop
    from rich.console import Console

    from backstay.ledger import drills
    from backstay.ledger.store import open_ledger
    from backstay.storage.state import StateFolder

    with contextlib.suppress(ValueError, OSError):  # both ends of every connection are here
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    results = []
    with contextlib.ExitStack() as stack:
        log, ledger = logging.getLogger("backstay"), None
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)  # its warnings are the drill's own doing
        if state:
            try:
                state.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise Problem(
                    f"cannot use the state folder {state} ({error.strerror}); "
                    "choose another with --state, or pass --no-record"
                ) from None
            ledger = stack.enter_context(contextlib.closing(open_ledger(StateFolder(state))))
        progress = stack.enter_context(Console(stderr=True).status("", refresh_per_second=4))
        for number, name in enumerate(names, 1):
            progress.update(f"{name} ({number} of {len(names)})")
            results.append(uvloop.run(play(name)))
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

    rows = [[f"Drill ({results[0].target})", "Result", "Answers", "Lost", "Detect", "Recover"]]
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
