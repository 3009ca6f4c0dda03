"""`backstay feedback`: see callers' reports, reject them, and erase a user's."""

import time
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import typer

from backstay.cli import feedback_cases
from backstay.cli.feedback_shared import ConfigFile, done, folder_of, opened, say, table
from backstay.cli.operating import AsJson, Folder, failures_reported

if TYPE_CHECKING:
    from backstay.ledger.feedback_summary import Summary
    from backstay.records.feedback import Report

Tenant = Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")]
Version = Annotated[str | None, typer.Option(metavar="NAME", help="Only this version.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(epilog="Example: backstay feedback --tenant acme")
    group.callback(invoke_without_command=True)(overview)
    group.command("list", epilog="Example: backstay feedback list --all --json")(overview)
    group.command(epilog="Example: backstay feedback reject REQUEST_ID")(reject)
    group.command(epilog="Example: backstay feedback forget ada --tenant acme")(forget)
    feedback_cases.register(group)
    app.add_typer(group, name="feedback")


def overview(
    context: typer.Context,
    tenant: Tenant = None,
    model: Model = None,
    version: Version = None,
    every: Annotated[bool, typer.Option("--all", help="List settled reports too.")] = False,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="List the newest N.")] = 100,
    state: Folder = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Sum up callers' reports, and list those that wait."""
    from backstay.records.problem import Problem

    if command := context.invoked_subcommand:
        if any((tenant, model, version, every, limit != 100, state, config, as_json)):
            raise Problem(f"put options after the command: backstay feedback {command} OPTIONS")
        return
    import msgspec

    from backstay.ledger import feedback
    from backstay.ledger.feedback_summary import summarise
    from backstay.ledger.totals import Scope

    scope, now = Scope(tenant, model, version), time.time()
    with opened(state, config, as_json) as database, database.reading() as connection:
        summary = summarise(connection, scope, now)
        reports = feedback.read(connection, scope, now, None if every else "waiting")
    listed, more = reports[:limit], len(reports[limit:])
    if as_json:
        typer.echo(msgspec.json.encode({"summary": summary, "reports": listed, "more": more}))
        return
    _show_summary(summary)
    _show_reports(listed)
    if more:
        say(f"And {more:,} more; raise --limit to see them.")
    elif not listed:
        say("No report is waiting.")


def reject(
    request_ids: Annotated[list[str], typer.Argument(metavar="REQUEST_ID...")],
    state: Folder = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Reject reports, so that they count in no share."""
    from backstay.ledger import feedback

    with opened(state, config, as_json) as database, database.writing() as connection:
        feedback.settle(connection, request_ids, "rejected", time.time())
    done("Reports rejected", len(set(request_ids)), as_json)


def forget(
    user: Annotated[str, typer.Argument(help="The name that callers send, or its pseudonym.")],
    tenant: Annotated[
        str, typer.Option(metavar="NAME", help="The user's tenant: `default`, if there are none.")
    ],
    state: Folder = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Erase a user's reports from the ledger's files."""
    import os

    from backstay.backends.erasure import empty_log
    from backstay.ledger import feedback
    from backstay.records.problem import Problem
    from backstay.runtime.admin_client import NoAnswer
    from backstay.storage.state import StateFolder

    with failures_reported(as_json):
        folder = folder_of(state, config)
    with opened(folder, None, as_json) as database:
        # A new secret would match nobody, and look like success.
        if not os.path.exists(folder / "secret"):
            raise Problem(f"{folder} has lost its secret, so no user can be found; restore it")
        secret = StateFolder(folder).secret()
        with database.writing() as connection:
            count = feedback.forget(connection, secret, tenant, user)
        with database.reading() as connection:
            if not empty_log(connection):
                raise NoAnswer(
                    f"reports deleted: {count}; but a reader holds the ledger's old pages, so run "
                    "this again when it has finished"
                )
    done("Reports erased", count, as_json)
    if not count:  # a misspelt name must not pass for an erasure
        mend = "check both names, in which letter case matters"
        typer.echo(f"No report matched that user in the tenant {tenant[:64]!a}; {mend}.", err=True)


def _show_summary(summary: "Summary") -> None:
    line = f"Of {summary.requests:,} requests in the last 7 days, {summary.reports:,} got a report"
    if summary.reports:
        line += f" ({_percent(summary.share_of_requests_reported)})"
    say(f"{line}." + (f" Rejected, and apart: {summary.rejected:,}." if summary.rejected else ""))
    if summary.incomplete:
        say("The ledger has gaps in that time, so there may have been more requests.")
    if summary.reports:
        rows = [
            (
                own.category,
                f"{own.reports:,}",
                *map(_percent, (own.share_of_reports, own.share_of_requests_reported)),
            )
            for own in summary.categories
        ]
        table(("Category", "Reports", "Share of reports", "Share of requests reported"), rows)
        say(summary.note)


def _show_reports(reports: "list[Report]") -> None:
    rows = [
        (
            *(r.request_id, time.strftime("%Y-%m-%d %H:%MZ", time.gmtime(r.reported_s))),
            *(r.category, r.tenant, r.user, r.model, r.version, r.state),
        )
        for r in reports
    ]
    table(("Request", "Reported", "Category", "Tenant", "User", "Model", "Version", "State"), rows)


def _percent(share: float | None) -> str:
    return "undefined" if share is None else f"{Decimal(f'{100 * share:.3g}'):f}%"
