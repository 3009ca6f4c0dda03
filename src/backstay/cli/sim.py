"""`backstay sim`: run one simulated engine."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

EXAMPLE = "Example: backstay sim --engine sglang --fault reset --fault-option after_tokens=20"
_SPEED = "Size and speed"
_FAULTS = "Faults"


def sim(
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Port 0 takes any free one.")
    ] = "127.0.0.1:8000",
    engine: Annotated[str, Option(help="The dialect: vllm, sglang or llamacpp.")] = "vllm",
    model: Annotated[str, Option(help="The model's name.")] = "sim",
    adapter: Annotated[
        list[str] | None, Option(metavar="NAME", help="A LoRA adapter. May be repeated.")
    ] = None,
    api_key: Annotated[str | None, Option(help="Ask callers for this key.")] = None,
    ssl_certfile: Annotated[Path | None, Option(help="Serve TLS with this certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, Option(help="The certificate's key.")] = None,
    slots: Annotated[int, Option(help="Sequences that run at once.", rich_help_panel=_SPEED)] = 16,
    context_tokens: Annotated[
        int, Option(help="The longest prompt plus answer.", rich_help_panel=_SPEED)
    ] = 131_072,
    kv_tokens: Annotated[
        int | None,
        Option(help="KV memory.", show_default="16,384 a slot", rich_help_panel=_SPEED),
    ] = None,
    max_waiting: Annotated[
        int | None,
        Option(help="The queue's length.", show_default="10,000", rich_help_panel=_SPEED),
    ] = None,
    prefill_tokens_per_s: Annotated[
        float, Option(help="How fast prompts are read.", rich_help_panel=_SPEED)
    ] = 20_000,
    prefill_chunk_tokens: Annotated[
        int, Option(help="The most prompt tokens in one step.", rich_help_panel=_SPEED)
    ] = 2048,
    token_gap_s: Annotated[
        float, Option(help="Seconds between the tokens of a lone answer.", rich_help_panel=_SPEED)
    ] = 0.02,
    answer_tokens: Annotated[
        int, Option(help="An answer's length, give or take a quarter.", rich_help_panel=_SPEED)
    ] = 64,
    reasoning_tokens: Annotated[
        int, Option(help="The length of the reasoning before it.", rich_help_panel=_SPEED)
    ] = 0,
    load_s: Annotated[
        float, Option(help="Seconds spent loading at the start.", rich_help_panel=_SPEED)
    ] = 0,
    idle_timeout_s: Annotated[
        float, Option(help="Seconds until an idle connection closes.", rich_help_panel=_SPEED)
    ] = 5,
    fault: Annotated[
        str,
        Option(
            metavar="NAME",
            help="error, queue_full, loading, reset, cut, abort, stream_error, hang, livelock, "
            "slow, slow_first_token, wrong, garbage or crash. POST /sim/fault changes it.",
            rich_help_panel=_FAULTS,
        ),
    ] = "none",
    fault_option: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Such as rate=0.1. Repeatable.", rich_help_panel=_FAULTS),
    ] = None,
    logprob_drift: Annotated[
        float, Option(help="How far logprobs move in a shared batch.", rich_help_panel=_FAULTS)
    ] = 0,
    remote_control: Annotated[
        bool,
        Option("--remote-control", help="Open /sim/ to other hosts.", rich_help_panel=_FAULTS),
    ] = False,
) -> None:
    """Run a simulated engine with switchable faults."""
    from backstay.config.values import parse_address
    from backstay.records.problem import Problem
    from backstay.sim.process import run_until_signal
    from backstay.sim.server import SimServer
    from backstay.sim.settings import SimSettings

    try:
        address = parse_address(listen)
    except ValueError as error:
        raise Problem(f"--listen is {listen!r}: {error}") from None
    options = {}
    for pair in fault_option or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise Problem(f"--fault-option is {pair!r}: write KEY=VALUE, such as rate=0.1")
        options[key] = value
    settings = SimSettings(
        engine=engine,
        model=model,
        slots=slots,
        context_tokens=context_tokens,
        kv_tokens=kv_tokens,
        max_waiting=max_waiting,
        prefill_tokens_per_s=prefill_tokens_per_s,
        prefill_chunk_tokens=prefill_chunk_tokens,
        token_gap_s=token_gap_s,
        answer_tokens=answer_tokens,
        reasoning_tokens=reasoning_tokens,
        logprob_drift=logprob_drift,
        api_key=api_key,
        load_s=load_s,
        idle_timeout_s=idle_timeout_s,
        adapters=tuple(adapter or ()),
        remote_control=remote_control,
    )
    server = SimServer(settings, address.host, address.port, ssl_certfile, ssl_keyfile)
    server.set_fault(fault, **options)
    was_asked = run_until_signal(
        server, lambda: print(f"Simulated {engine} engine at {server.url}", flush=True)
    )
    if not was_asked:
        print("backstay: the simulated engine crashed, as its fault asked", file=sys.stderr)
        raise Exit(1)
