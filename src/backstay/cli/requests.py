"""`backstay request` and `backstay top`: single requests, from the ledger."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from backstay.cli.columns import columns
from backstay.cli.feedback_shared import folder_of
from backstay.cli.operating import AsJson, Folder, failures_reported

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from backstay.ledger.heaviest import Heaviest
    from backstay.ledger.story import Story

EXAMPLE = "Example: backstay request req_18f4c2a09b3e71d05c1a9e42"
TOP_EXAMPLE = "Example: backstay top --by time --window 1h --tenant acme"

_Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", readable=False, help="A config that names the state folder."),
]
_Name = Annotated[str | None, typer.Option(metavar="NAME", help="Only this one's requests.")]
_Claim = Annotated[
    str | None, typer.Option(metavar="NAME", help="As callers send it, or its pseudonym.")
]
_VERDICTS = {
    "ok": "finished normally",
    "rejected": "the engine refused the request",
    "missing": "the engine lacks the model or the route",
    "busy": "the engine's queue was full",
    "failed": "the engine answered with an error",
    "broken": "the answer was cut or unreadable",
    "unreachable": "no connection could be made",
    "stalled": "the replica stopped making tokens",
    "moved": "taken off a replica that is out of use",
    "outrun": "the other attempt was quicker",
    "cancelled": "the caller left, or the gateway stopped",
    "expired": "the deadline passed",
}


def register(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(request)
    app.command(epilog=TOP_EXAMPLE)(top)


def request(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="The reply's x-request-id.")],
    state: Folder = None,
    config: _Config = None,
    as_json: AsJson = False,
) -> None:
    """Show one request's whole story, attempt by attempt."""
    from backstay.ledger.story import find
    from backstay.records.problem import Problem

    with _reading(state, config, as_json) as (connection, _):
        found = find(connection, request_id)
        if isinstance(found, str):
            raise Problem(found)
    _print(found, _story_lines(found), as_json)


def top(
    by: Annotated[
        str,
        typer.Option(metavar="WHAT", help="tokens, input, output, time, queue or first-token."),
    ] = "tokens",
    window: Annotated[str, typer.Option(metavar="DURATION", help="How far back to look.")] = "24h",
    until: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The window's end, in UTC.", show_default="now"),
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="How many, up to 1000.")] = 20,
    tenant: _Name = None,
    model: _Name = None,
    lane: _Name = None,
    outcome: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="good, bad, cancelled, unauthenticated or malformed."),
    ] = None,
    user: _Claim = None,
    session: _Claim = None,
    state: Folder = None,
    config: _Config = None,
    as_json: AsJson = False,
) -> None:
    """List the heaviest requests, by tokens or by time."""
    from backstay.ledger.heaviest import heaviest
    from backstay.storage.state import StateFolder

    filters = {"tenant": tenant, "model": model, "lane": lane, "outcome": outcome}
    filters |= {"user": user, "session": session}
    with _reading(state, config, as_json) as (connection, folder):
        now = time.time()
        # Without the secret, only a pseudonym can match.
        secret = StateFolder(folder).secret() if (folder / "secret").exists() else b""
        found = heaviest(
            connection,
            by=by,
            window=window,
            until=until,
            limit=limit,
            filters=filters,
            now=now,
            secret=secret,
        )
    _print(found, _top_lines(found), as_json)


@contextlib.contextmanager
def _reading(
    state: Path | None, config: Path | None, as_json: bool
) -> "Iterator[tuple[Connection, Path]]":
    from backstay.ledger.store import ledger_in

    with failures_reported(as_json), Console(stderr=True).status("Reading the ledger"):
        folder = folder_of(state, config)
        with ledger_in(folder) as database, database.reading() as connection:
            yield connection, folder


def _print(found: object, lines: Iterator[str], as_json: bool) -> None:
    import msgspec

    from backstay.config.faults import printable

    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(found)))
    else:
        typer.echo("\n".join(map(printable, lines)))


def _story_lines(s: "Story") -> Iterator[str]:
    from backstay.ledger.story import iso

    facts = {
        "Request": s.request_id,
        "Outcome": f"{s.outcome}{f' ({s.reason})' if s.reason else ''}, status {s.status}",
        "Arrived": f"{iso(s.arrived_s)}, {s.api}{', streamed' if s.stream else ''}",
        "Tenant": s.tenant + (", within its provisioned throughput" if s.provisioned else ""),
        "User": s.user,
        "Session": s.session,
        "Model": s.model + (f", version {s.version}" if s.version else ""),
        "Lane": s.lane,
        "Time": _times(s),
        "Tokens": _tokens(s),
        "Resumed": f"{s.resumes} time(s)" if s.resumes else "",
        "Unprotected": "from some point on, it could not have been resumed" * s.unprotected,
        "Fallback": s.fallback,
        "Client retry": f"number {s.client_retry}" if s.client_retry else "",
        "Over limits": f"{', '.join(s.observed)} (observed only)" if s.observed else "",
        "Trace": s.trace_id,
    }
    yield from columns([[name, value] for name, value in facts.items() if value])
    yield ""
    if not s.attempts:
        yield "It was sent to no replica."
        return
    rows = [["Attempt", "Replica", "Began", "Took", "Input", "Output", "Verdict"]]
    for number, a in enumerate(s.attempts, 1):
        rows.append(
            [
                f"{number}" if a.role == "first" else f"{number} {a.role}",
                a.replica,
                f"+{a.began_s:.3f} s",
                f"{a.duration_s:.3f} s",
                f"{a.input_tokens:,}",
                f"{a.output_tokens:,}",
                f"{a.verdict}: {_VERDICTS[a.verdict]}",
            ]
        )
    yield from columns(rows, range(2, 6))


def _times(s: "Story") -> str:
    parts = [f"{s.duration_s:.3f} s in all", f"{s.queue_s:.3f} s queued"]
    if s.first_token_s is not None:
        parts.append(f"first token at {s.first_token_s:.3f} s")
    if s.token_gap_s is not None:
        parts.append(f"then one every {s.token_gap_s * 1000:.1f} ms")
    return ", ".join(parts)


def _tokens(s: "Story") -> str:
    cached = "" if s.cached_tokens is None else f" ({s.cached_tokens:,} cached)"
    reasoning = f" ({s.reasoning_tokens:,} reasoning)" if s.reasoning_tokens else ""
    source = "as the engine counted" if s.is_counted else "estimated"
    return f"{s.input_tokens:,} in{cached}, {s.output_tokens:,} out{reasoning}, {source}"


def _top_lines(found: "Heaviest") -> Iterator[str]:
    from backstay.ledger.story import iso

    window = f"from {iso(found.from_s)} to {iso(found.until_s)}"
    if found.requests:
        yield f"The heaviest by {found.by}, of those that ended {window}"
        yield ""
        times = ["Seconds", "Queued", "First token"]
        rows = [["Request", "Tenant", "Model", "Input", "Output", *times, "Outcome"]]
        rows += [
            [
                *(s.request_id, s.tenant or "-", s.model or "-"),
                *(f"{s.input_tokens:,}", f"{s.output_tokens:,}"),
                *(f"{s.duration_s:.2f}", f"{s.queue_s:.2f}"),
                "-" if s.first_token_s is None else f"{s.first_token_s:.2f}",
                s.outcome + (f" ({s.reason})" if s.reason else ""),
            ]
            for s in found.requests
        ]
        yield from columns(rows, range(3, 8))
    else:
        yield f"No such request ended {window}. A longer --window looks further back."
    if found.kept_from_s is not None:
        yield f"Requests that ended before {iso(found.kept_from_s)} are no longer kept."
