"""The demo's callers, and a count of what each kind of them got."""

import asyncio
import contextlib
import itertools
import json
import statistics
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import httpx
from msgspec import Struct

TIMEOUT_S = 120.0
RECENT = 1000  # the first-token times that are kept for each kind


@dataclass(frozen=True)
class Habit:
    """One kind of caller. It waits for its answers before it asks again, which bounds the load."""

    name: str
    words: int  # of each prompt
    answer_tokens: int
    pause_s: float
    users: int = 1
    at_once: int = 1  # requests from each user
    start_s: float = 0.0
    reports_one_in: int = 0  # of its answers, as wrong; 0 for none


class Result(Struct):
    caller: str
    answered: int
    resumed: int  # of those answered
    errors: dict[str, int]  # by status and code
    first_token_median_s: float | None


@dataclass
class _Seen:
    answered: int = 0
    resumed: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    first_token_s: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))


class Callers:
    def __init__(self, url: str, model: str, habits: list[Habit]) -> None:
        self._url = f"{url}/v1/chat/completions"
        self._feedback_url = f"{url}/v1/feedback"
        self._model = model
        self._seen = {habit: _Seen() for habit in habits}
        self._numbers = itertools.count()

    async def run(self) -> None:
        """Call until cancelled."""
        async with (
            httpx.AsyncClient(timeout=TIMEOUT_S, trust_env=False) as http,
            asyncio.TaskGroup() as tasks,
        ):
            for habit in self._seen:
                for user in range(habit.users):
                    tasks.create_task(self._keep_calling(http, habit, user))

    def results(self) -> list[Result]:
        return [
            Result(
                habit.name,
                seen.answered,
                seen.resumed,
                dict(seen.errors),
                statistics.median(seen.first_token_s) if seen.first_token_s else None,
            )
            for habit, seen in self._seen.items()
        ]

    async def _keep_calling(self, http: httpx.AsyncClient, habit: Habit, user: int) -> None:
        await asyncio.sleep(habit.start_s + habit.pause_s * user / habit.users)
        while True:
            await asyncio.gather(*(self._call(http, habit, user) for _ in range(habit.at_once)))
            await asyncio.sleep(habit.pause_s)

    async def _call(self, http: httpx.AsyncClient, habit: Habit, user: int) -> None:
        # The number comes first, so that no prompt is in an engine's prefix cache.
        prompt = f"Question {next(self._numbers)}. Tell me about the" + " sea" * habit.words
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": habit.answer_tokens,
            "stream": True,
            "user": f"{habit.name} {user}",
        }
        seen, began_s = self._seen[habit], time.monotonic()
        try:
            async with http.stream("POST", self._url, json=body) as reply:
                error, first_token_at_s, resumed = await _read(reply)
        except (httpx.HTTPError, ValueError, LookupError):
            error, first_token_at_s, resumed = "no readable reply", None, False
        if error:
            seen.errors[error] += 1
            return
        seen.answered += 1
        seen.resumed += resumed
        if first_token_at_s is not None:
            seen.first_token_s.append(first_token_at_s - began_s)
        if habit.reports_one_in and seen.answered % habit.reports_one_in == 0:
            report = {"request_id": reply.headers["x-request-id"], "category": "wrong_answer"}
            with contextlib.suppress(httpx.HTTPError):
                await http.post(self._feedback_url, json=report)


async def _read(reply: httpx.Response) -> tuple[str, float | None, bool]:
    """What went wrong, if anything, when the first token came, and whether it was resumed."""
    if reply.status_code != 200:
        code = json.loads(await reply.aread())["error"]["code"]
        return f"{reply.status_code} {code}", None, False
    error, first_token_at_s, resumed = "cut short", None, False
    async for line in reply.aiter_lines():
        resumed |= line.startswith(": resumed")
        if not line.startswith("data: {"):
            continue
        event = json.loads(line.removeprefix("data: "))
        if "error" in event:
            return f"{event['error']['code']} in the stream", None, resumed
        for choice in event["choices"]:
            if first_token_at_s is None and choice["delta"].get("content"):
                first_token_at_s = time.monotonic()
            if choice.get("finish_reason") in ("stop", "length"):
                error = ""
    return error, first_token_at_s, resumed
