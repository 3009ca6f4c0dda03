"""The drills in which one caller asks for too much, and the others must not feel it."""

import asyncio
import math
from collections import Counter

from backstay.drills.answer import Answer
from backstay.drills.callers import LONGEST_WAIT_S
from backstay.drills.finding import Finding, NotApplicable, now
from backstay.drills.layout import CALLERS, FLOOD, SHORT_WORDS
from backstay.drills.stage import Stage

_MANUAL_TOKENS = 120_000
_LONGEST_MANUAL_TOKENS = 2_000_000
_LONG_TOKENS = 7000
_TEMPLATE_TOKENS = 100  # with room for the answer
_GREEDY_REQUESTS = 20
_MOST_CALLERS = 500
_OVERLOAD = 5
_FLOOD_S = 8.0
_SHORT_ANSWER_TOKENS = 16
_CALL_S = 30.0


async def pasted_manual(stage: Stage) -> Finding:
    limit = stage.layout.max_input_tokens
    tokens = _MANUAL_TOKENS if limit == math.inf else max(_MANUAL_TOKENS, int(limit) + 1)
    if tokens > _LONGEST_MANUAL_TOKENS:
        raise NotApplicable(f"max_input_tokens is over {_LONGEST_MANUAL_TOKENS:,}")
    await stage.warm_up(_SHORT_ANSWER_TOKENS)
    began_s = now()
    answers = await _at_once(stage, 1, tokens)
    refused = [answer for answer in answers if answer.status == 413]
    finding = _finding(stage, f"a prompt of {tokens:,} tokens was sent", began_s, refused)
    if not refused:
        finding.failures.append("it did not get 413; set limits.max_input_tokens")
    return finding


async def greedy_user(stage: Stage) -> Finding:
    limit = stage.layout.config.limits.per_user_concurrency
    count = max(_GREEDY_REQUESTS, 2 * (limit or 0))
    if count > _MOST_CALLERS:
        raise NotApplicable(f"per_user_concurrency is over {_MOST_CALLERS // 2}")
    await stage.warm_up(_SHORT_ANSWER_TOKENS)
    began_s = now()
    answers = await _at_once(stage, count, SHORT_WORDS, user="greedy")
    refused = [answer for answer in answers if answer.status == 429]
    summary = f"one user sent {count} requests at once, and {len(refused)} got 429"
    finding = _finding(stage, summary, began_s, refused)
    if not refused:
        finding.failures.append("none was refused; set and enforce limits.per_user_concurrency")
    elif limit and count - len(refused) > limit:
        finding.failures.append(f"{count - len(refused)} were let in, past the limit of {limit}")
    return finding


async def long_prompts(stage: Stage) -> Finding:
    layout = stage.layout
    border = layout.lanes[0].size.value if len(layout.lanes) > 1 else 0
    contexts = [layout.engine(name).context_tokens for name in layout.replicas]
    most = min(layout.max_input_tokens, max(contexts)) - _TEMPLATE_TOKENS
    tokens = int(min(max(_LONG_TOKENS, border + 1), most))
    if tokens <= max(border, _TEMPLATE_TOKENS):
        raise NotApplicable("the limits let no long prompt in")
    count = _flood_size(2 * layout.room(layout.replicas))
    summary = f"{count} callers kept sending {tokens:,} tokens"
    # They share the steady callers' tenant and place in the queue, so only lanes can part them.
    return await _flood(stage, summary, count, tokens, CALLERS, "give long prompts their own lane")


async def overload(stage: Stage) -> Finding:
    count = _flood_size(_OVERLOAD * int(stage.most_running()))
    summary = f"a tenant of low priority kept {count} requests open, {_OVERLOAD} times the room"
    return await _flood(stage, summary, count, SHORT_WORDS, FLOOD, "")


def _flood_size(count: int) -> int:
    if count > _MOST_CALLERS:
        raise NotApplicable("one process cannot flood so many replicas; drill a copy with fewer")
    return count


async def _at_once(stage: Stage, count: int, words: int, user: str | None = None) -> list[Answer]:
    callers, model = stage.callers, stage.layout.routes[0].model
    calls = [callers.spawn(callers.call(model, words, user=user)) for _ in range(count)]
    done, _ = await asyncio.wait(calls, timeout=_CALL_S)
    return [call.result() for call in done]


async def _flood(
    stage: Stage, summary: str, count: int, words: int, key: str, mend: str
) -> Finding:
    await stage.warm_up(_SHORT_ANSWER_TOKENS)
    callers, model, began_s = stage.callers, stage.layout.routes[0].model, now()
    unexplained: Counter[str] = Counter()

    async def keep_asking(delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        while True:
            answer = await callers.call(model, words, key=key)
            if answer.fault:
                is_shed = answer.status in (429, 503) and answer.has_retry_after
                if not (is_shed or answer.is_fallback or answer.status == 504):
                    unexplained[answer.fault] += 1
                await asyncio.sleep(1)

    flood = [callers.spawn(keep_asking(number / count)) for number in range(count)]
    await asyncio.sleep(_FLOOD_S)
    for task in flood:
        task.cancel()
    await callers.finish(stage.limit_s)
    finding = _finding(stage, summary, began_s, [])
    finding.failures += [f"{n} of the flood ended in {why}" for why, n in unexplained.items()]
    if callers.longest_wait_s > LONGEST_WAIT_S:
        waited = f"another caller waited {callers.longest_wait_s:.1f} s for a first token"
        finding.failures.append("; ".join(filter(None, (waited, mend))))
    return finding


def _finding(stage: Stage, summary: str, began_s: float, refused: list[Answer]) -> Finding:
    first_s = min((answer.ended_s for answer in refused if answer.ended_s), default=None)
    detect_s = None if first_s is None else first_s - began_s
    return Finding(summary, detect_s, max(0.0, stage.callers.troubled_s - began_s))
