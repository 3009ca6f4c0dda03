"""`backstay feedback`'s regression cases: write, keep and run them."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from backstay.cli.feedback_shared import ConfigFile, done, opened, say, table
from backstay.cli.operating import AsJson, Folder, failures_reported

if TYPE_CHECKING:
    from backstay.config.schema import Replica
    from backstay.console.release_gate import GateReport, Result
    from backstay.ledger.case_format import Case

_WRITE_EXAMPLE = (
    "Example: backstay feedback write REQUEST_ID --reason 'Gave the old capital' "
    "--prompt 'What is the capital of Brazil?' --must-hold Brasília"
)


def register(group: typer.Typer) -> None:
    example = "Example: backstay feedback"
    group.command(epilog=_WRITE_EXAMPLE)(write)
    group.command("cases", epilog=f"{example} cases --json")(list_cases)
    group.command(epilog=f"{example} remove old-capital")(remove)
    group.command(epilog=f"{example} export > cases.json")(export)
    group.command("import", epilog=f"{example} import cases.json")(import_cases)
    group.command(epilog=f"{example} run --config backstay.yaml --version 2026-12")(run)


def write(
    request_id: Annotated[str, typer.Argument(help="The reported request.")],
    reason: Annotated[str, typer.Option(help="What went wrong. Name nobody.")],
    prompt: Annotated[str | None, typer.Option(help="The user's message.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message before it.")] = None,
    messages: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="A JSON list of messages before it."),
    ] = None,
    must_hold: Annotated[
        list[str] | None, typer.Option(help="A phrase that the answer must hold. Repeatable.")
    ] = None,
    must_not_hold: Annotated[
        list[str] | None, typer.Option(help="A phrase that it must not hold. Repeatable.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The longest answer.")] = 512,
    name: Annotated[str, typer.Option(help="By default, made from the case.")] = "",
    state: Folder = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Write a regression case from a report. Backstay has no prompts, so you supply one."""
    import msgspec

    from backstay.ledger import case_format, cases
    from backstay.ledger.case_format import Draft, Message
    from backstay.records.problem import Problem
    from backstay.tables.lines import file_name

    with opened(state, config, as_json) as database:
        if not (prompt or messages):
            raise Problem("Backstay stores no prompt; give the case's with --prompt or --messages")
        said = [Message("system", system)] if system else []
        if messages:
            source = file_name(messages)
            said += case_format.decode(
                case_format.read_text(messages, source), list[Message], source
            )
        said += [Message("user", prompt)] if prompt else []
        fields = {"name": name, "reason": reason, "max_tokens": max_tokens, "messages": said}
        fields |= {"must_hold": must_hold or [], "must_not_hold": must_not_hold or []}
        # Through JSON, so that flags meet the same limits as a file.
        draft = case_format.decode(
            json.dumps(fields, default=msgspec.structs.asdict), Draft, "the case"
        )
        with database.writing() as connection:
            case = cases.write_from(connection, request_id, draft, time.time())
    typer.echo(msgspec.json.encode(case) if as_json else f"Wrote the case {case.name}.")


def list_cases(state: Folder = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """List the regression cases."""
    import msgspec

    stored = _stored(state, config, as_json)
    if as_json:
        typer.echo(msgspec.json.encode(stored))
    elif stored:
        rows = [(case.name, case.model, case.category or "", case.reason) for case in stored]
        table(("Case", "Model", "Category", "Reason"), rows)
    else:
        say("There are no cases. `backstay feedback write` makes one from a report.")


def remove(
    names: Annotated[list[str], typer.Argument(metavar="CASE...")],
    state: Folder = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Remove regression cases."""
    from backstay.backends.erasure import empty_log
    from backstay.ledger import cases

    with opened(state, config, as_json) as database:
        with database.writing() as connection:
            count = cases.remove(connection, names)
        with database.reading() as connection:
            empty_log(connection)
    done("Cases removed", count, as_json)


def export(state: Folder = None, config: ConfigFile = None) -> None:
    """Print every case, as a file for `import` and `run --cases`."""
    from backstay.ledger import case_format

    typer.echo(case_format.dumps(_stored(state, config, False)))


def import_cases(
    file: Annotated[Path, typer.Argument(readable=False, help="An export, or - for stdin.")],
    replace: Annotated[bool, typer.Option("--replace", help="Replace cases by name.")] = False,
    state: Folder = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Add a file's cases, all or none."""
    from backstay.ledger import cases

    with opened(state, config, as_json) as database:
        new = _in_file(file)
        with database.writing() as connection:
            count = cases.add(connection, new, replace=replace)
    done("Cases added or replaced", count, as_json)


def run(
    replica: Annotated[
        list[str] | None,
        typer.Option(metavar="URL|NAME", help="A URL, or a name in the config. Repeatable."),
    ] = None,
    version: Annotated[
        str | None, typer.Option(metavar="NAME", help="The config's replicas of this version.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run only this model's cases.")
    ] = None,
    served_as: Annotated[
        str | None, typer.Option(metavar="NAME", help="Ask for this model in place of a case's.")
    ] = None,
    cases: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="An export, in place of the ledger's."),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="BACKSTAY_REPLICA_KEY", help="For a URL that no config has."),
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="For one answer.")] = "2m",
    state: Folder = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Run the cases as a release gate. Exits 1 unless there are some, and all pass."""
    import asyncio
    import itertools

    import msgspec

    from backstay.config.load import load_config
    from backstay.config.values import parse_duration
    from backstay.console.release_gate import choose_replicas, run_cases
    from backstay.records.problem import Problem

    with failures_reported(as_json):
        if not (replica or version):
            raise Problem("say where to run them, with --replica URL|NAME or --version NAME")
        try:
            timeout_s = parse_duration(timeout)
        except ValueError as error:
            raise Problem(f"--timeout: {error}") from None
        loaded = load_config(config) if config else None
        names = [own for own in replica or () if "://" not in own]
        if loaded is None and (names or version is not None):
            raise Problem("a replica's name or a version needs --config; a URL begins with http://")
        known = loaded.replicas if loaded else []
        chosen = choose_replicas(loaded, names, version) if loaded else []
        chosen += [_at(own, known, api_key) for own in replica or () if "://" in own]
        chosen = list({own.label: own for own in chosen}.values())
        found = _in_file(cases) if cases else None
    if found is None:
        found = _stored(state or (loaded.state if loaded else None), None, as_json)
    answers = itertools.count(1)
    with Console(stderr=True).status("Running the cases") as progress:

        def advance(_: "Result") -> None:
            progress.update(f"Running the cases: {next(answers):,} answered")

        report = asyncio.run(
            run_cases(
                found,
                chosen,
                version=version,
                model=model,
                served_as=served_as,
                timeout_s=timeout_s,
                on_result=advance,
            )
        )
    if as_json:
        typer.echo(msgspec.json.encode(report))
    else:
        _show(report)
    raise typer.Exit(0 if report.ok else 1)


def _at(url: str, known: "list[Replica]", api_key: str | None) -> "Replica":
    """A URL that the config has keeps its key and TLS."""
    from pydantic import ValidationError

    from backstay.config.schema import Replica
    from backstay.records.problem import Problem

    try:
        asked = Replica(url=url, api_key=api_key or None)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        flag = "--replica" if fault["loc"] == ("url",) else "--api-key"
        mend = fault["msg"].removeprefix("Value error, ").replace("set api_key", "pass --api-key")
        raise Problem(f"{flag}: {mend}") from None
    unknown = asked.model_copy(update={"name": asked.url})
    return next((own for own in known if own.url == asked.url), unknown)


def _stored(state: Path | None, config: Path | None, as_json: bool) -> "list[Case]":
    from backstay.ledger import cases

    with opened(state, config, as_json) as database, database.reading() as connection:
        return cases.read(connection)


def _in_file(path: Path) -> "list[Case]":
    from backstay.ledger import case_format
    from backstay.tables.lines import file_name

    source = file_name(path)
    return case_format.loads(case_format.read_text(path, source), source)


def _show(report: "GateReport") -> None:
    rows = [
        (own.case, own.replica, "passed" if own.passed else "FAILED", "; ".join(own.faults))
        for own in report.results
    ]
    table(("Case", "Replica", "Result", "Why"), rows)
    for own in report.results:
        if own.answer:
            say(f"{own.replica} answered {own.case} with: {own.answer}")
    if report.skipped:
        say(f"Skipped, as they serve no case's model: {', '.join(report.skipped)}")
    for problem in report.problems:
        say(f"Problem: {problem}")
    verdict = "The gate passes" if report.ok else "The gate fails"
    say(f"{verdict}: {report.passed:,} passed, {report.failed:,} failed.")
