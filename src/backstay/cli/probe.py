"""`backstay probe`: ask a Backstay for a real completion, from another machine."""

from pathlib import Path
from typing import Annotated

import typer

from backstay.cli.operating import AsJson, failures_reported

EXAMPLE = "Example: backstay probe https://llm.example.com --every 30s --config probe.yaml"
KEY_VARIABLE = "BACKSTAY_PROBE_KEY"


def probe(
    url: Annotated[str, typer.Argument(help="The gateway's URL.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model.", show_default="the first listed")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat/--no-chat", help="--no-chat uses /v1/completions.")
    ] = True,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="For each probe.")] = "30s",
    every: Annotated[
        str | None, typer.Option(metavar="TIME", help="Repeat this often, until stopped.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="With --every, alert this file's alerts.receivers."
        ),
    ] = None,
    failures: Annotated[int, typer.Option(min=1, help="Alert after this many in a row.")] = 3,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", readable=False, help="Keep alerts here, so that a restart repeats none."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Ask for a real, short completion, and exit 1 if none comes. BACKSTAY_PROBE_KEY is its key."""
    import asyncio
    import hashlib
    import os
    import re
    from collections.abc import Callable
    from datetime import UTC, datetime
    from typing import Any

    import msgspec

    from backstay.config.alerts import Alerts
    from backstay.config.faults import printable
    from backstay.config.load import load_config
    from backstay.config.values import parse_duration, parse_url
    from backstay.ledger.alerting import probe as probing
    from backstay.records.problem import Problem

    def parsed(name: str, parse: Callable[[str], Any], text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise Problem(f"{name}: {error}".replace("api_key", KEY_VARIABLE)) from None

    def show(result: probing.Result) -> None:
        when = datetime.fromtimestamp(result.time_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        said = result.error or f"{result.model} answered"
        line = f"{when}  {'ok    ' if result.ok else 'FAILED'}  {result.duration_s:6.2f} s  {said}"
        typer.echo(msgspec.json.encode(result) if as_json else printable(line))

    with failures_reported(as_json):
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise Problem(f"{KEY_VARIABLE} holds more than a key; write ASCII with no spaces")
        if model is not None and not model.isprintable():
            raise Problem("--model: write printable characters")
        timeout_s = parsed("--timeout", parse_duration, timeout)
        target = probing.Target(parsed("URL", parse_url, url), model, key, timeout_s, chat)
        every_s = None if every is None else parsed("--every", parse_duration, every)
        if (config or state) and not every_s:
            raise Problem("only a probe that repeats can alert and resolve; add --every 30s")
        alerts, path = Alerts(), None
        if config:
            # A config needs a replica, and the probe's own file has none. It is never called.
            alerts = load_config(config, replicas=["http://unused.invalid"]).alerts
            if not any(r.takes(alerts.recipient) for r in alerts.receivers.values()):
                raise Problem(
                    f"no receiver takes alerts for {alerts.recipient}; add one to alerts.receivers"
                )
        if state:
            try:
                state.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise Problem(f"--state: cannot use {state}: {error.strerror}") from None
            name = hashlib.sha256(f"{target.url} {model}".encode()).hexdigest()[:16]
            path = state / f"probe-{name}.json"
    if every_s:
        asyncio.run(
            probing.watch(target, alerts, every_s=every_s, failures=failures, path=path, show=show)
        )
    else:
        show(result := asyncio.run(probing.probe(target)))
        raise typer.Exit(0 if result.ok else 1)
