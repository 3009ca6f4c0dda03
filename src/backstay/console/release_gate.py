"""Runs regression cases straight against replicas. What was not shown to pass has failed."""

import asyncio
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from backstay.config.schema import Config, Replica
from backstay.engines.dialect import NotReady, Reply
from backstay.engines.listing import get_cards
from backstay.engines.replies import dig, items, require_object
from backstay.gateway.upstream import Pool, explain
from backstay.ledger.case_format import Case, faults_in
from backstay.records.problem import Problem

TIMEOUT_S = 120.0
_LISTING_S = 10.0
_MEND = "choose cases with --model, or name the model to ask for with --served-as"
_CHAT = "/v1/chat/completions"
_REPLICAS_AT_ONCE = 8
_SHOWN_CHARACTERS = 300


class Result(Struct):
    case: str
    replica: str  # empty if none serves the case's model
    passed: bool
    faults: list[str]
    answer: str = ""  # how it began, if it failed


class GateReport(Struct):
    ok: bool
    cases: int
    passed: int  # results, of which each case has one for each replica of its model
    failed: int
    problems: list[str]  # each fails the gate
    skipped: list[str]  # replicas of the version that serve no case's model
    results: list[Result]


def choose_replicas(config: Config, names: Sequence[str], version: str | None) -> list[Replica]:
    """Raises Problem."""
    labels = [replica.label for replica in config.replicas]
    versions = sorted({replica.version for replica in config.replicas if replica.version})
    for name in names:
        if name not in labels:
            raise Problem(f"the config has no replica {name[:64]!a}; it has {', '.join(labels)}")
    if version is not None and version not in versions:
        there = f"it has {', '.join(versions)}" if versions else "give its replicas a `version`"
        raise Problem(f"no replica in the config has the version {version[:64]!a}; {there}")
    return [r for r in config.replicas if r.label in names or (version and r.version == version)]


async def run_cases(
    cases: Sequence[Case],
    replicas: Sequence[Replica],
    *,
    version: str | None = None,
    model: str | None = None,
    served_as: str | None = None,
    timeout_s: float = TIMEOUT_S,
    on_result: Callable[[Result], None] = lambda result: None,
) -> GateReport:
    """`model` chooses cases. `served_as` is the name to ask for, in place of each case's own.

    A `version` may span models, so one of its replicas may have no case to run. No other may.
    """
    cases = [case for case in cases if model is None or case.model in (model, "")]
    if not cases:
        nothing = "there are no cases" + (f" for the model {model[:64]!a}" if model else "")
        return GateReport(False, 0, 0, 0, [f"{nothing}, so nothing was checked"], [], [])
    results: list[Result] = []
    problems: list[str] = []
    skipped: list[str] = []
    turns = asyncio.Semaphore(_REPLICAS_AT_ONCE)

    async def run_on(replica: Replica) -> None:
        pool = None
        try:
            async with turns:
                pool = Pool(replica)
                served = await _served(pool, replica)
                asked = [(case, served_as or case.model or model or served[0]) for case in cases]
                if not (asked := [(case, name) for case, name in asked if name in served]):
                    if served_as and (version is None or replica.version != version):
                        raise NotReady(f"it serves {served[0]!a}, and not {served_as!a}")
                    if version is None or replica.version != version:
                        raise NotReady(
                            f"it serves {served[0]!a}, and no case asks for that; {_MEND}"
                        )
                    skipped.append(replica.label)
                # One at a time: a batch can change a greedy answer, and the replica may be serving.
                for case, name in asked:
                    async with asyncio.timeout(timeout_s):
                        reply = await pool.fetch(_CHAT, _body(case, name))
                    results.append(_judge(case, replica.label, reply))
                    on_result(results[-1])
        except (OSError, NotReady) as error:
            cause = explain(error) if isinstance(error, OSError) else error
            problems.append(f"{replica.label} did not finish its cases: {cause}")
        finally:
            if pool:
                pool.close_idle()

    await asyncio.gather(*map(run_on, replicas))
    ran = {result.case for result in results}
    for case in cases:
        if case.name not in ran:
            cause = "it did not run"
            if not problems:
                cause = f"no chosen replica serves {served_as or case.model or model!a}; {_MEND}"
            results.append(Result(case.name, "", False, [cause]))
    results.sort(key=lambda result: (result.case, result.replica))
    failed = sum(not result.passed for result in results)
    ok, passed = not (failed or problems), len(results) - failed
    return GateReport(ok, len(cases), passed, failed, sorted(problems), sorted(skipped), results)


async def _served(pool: Pool, replica: Replica) -> list[str]:
    if replica.models:
        return replica.models
    async with asyncio.timeout(_LISTING_S):
        cards = await get_cards(pool.fetch)
    if not cards:
        raise NotReady("it lists no model")
    return [card["id"] for card in cards]


def _body(case: Case, model: str) -> bytes:
    asked = {"model": model, "messages": case.messages, "max_tokens": case.max_tokens}
    return msgspec.json.encode(asked | {"temperature": 0, "seed": 0})


def _judge(case: Case, replica: str, reply: Reply) -> Result:
    try:
        choice = next(iter(items(require_object(_CHAT, reply).get("choices"))), None)
    except NotReady as refusal:
        return Result(case.name, replica, False, [str(refusal)])
    content, finish = dig(choice, "message", "content"), dig(choice, "finish_reason")
    answer = content.encode(errors="replace").decode() if isinstance(content, str) else ""
    faults = faults_in(case, answer, is_cut=finish == "length")
    if finish not in ("stop", "length"):
        faults.append("it did not finish normally")
    shown = answer[:_SHOWN_CHARACTERS] if faults else ""
    return Result(case.name, replica, not faults, faults, shown)
