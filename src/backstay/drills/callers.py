"""A drill's callers: steady ones, whose answers are judged, and those who do the harm."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Coroutine
from typing import Any

import msgspec

from backstay.drills.answer import PAUSE_S, Answer
from backstay.drills.layout import CALLERS, Route
from backstay.gateway.upstream import Pool
from backstay.records.drill import MARK_HEADER

ANSWER_TOKENS = 44
ANSWER_S = 1.0  # about what those take on a simulated replica
LONGEST_WAIT_S = 2.0  # for a first token
WRONG = "wrong text"
_MOST_OPEN = 2000
_FIRST_ANSWERS_S = 30.0


def _key_header(key: str) -> bytes:
    return b"x-api-key: %b\r\n" % key.encode() if key else b""


class Callers:
    def __init__(self, pool: Pool, key: str = CALLERS, mark: str = "") -> None:
        """Only real engines' callers carry a mark. Those engines may word an answer anew."""
        self._pool = pool
        self._headers = _key_header(key) + (
            b"%b: %b\r\n" % (MARK_HEADER, mark.encode()) if mark else b""
        )
        self._checks_text = not mark
        self._pause_s = LONGEST_WAIT_S if mark else PAUSE_S
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._arrivals: asyncio.Task[None] | None = None
        self._right: dict[object, str] = {}
        self._open: dict[Answer, None] = {}
        self._troubled_s = 0.0
        self.began_s = self._loop.time()
        self.answers = 0
        self.lost: Counter[str] = Counter()  # by cause
        self.longest_wait_s = 0.0

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def call(
        self, model: str, words: int, *, key: str = CALLERS, user: str | None = None
    ) -> Answer:
        """A plain call that is not judged. No two share a prefix."""
        body = self._body(
            model, f"{next(self._numbers)}{' word' * words}", ANSWER_TOKENS, user=user
        )
        answer = Answer(None)
        await answer.get(self._pool, _key_header(key), body, is_stream=False)
        return answer

    async def learn(self, routes: list[Route], tokens: int) -> str:
        """Note each route's right answer, on the healthy fleet. Returns what went wrong."""
        for first in range(0, len(routes), 4):
            answers = [Answer(route) for route in routes[first : first + 4]]
            streams = zip(answers, routes[first:], strict=False)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_ANSWERS_S):
                    await asyncio.gather(*(self._stream(*each, tokens) for each in streams))
            for answer in answers:
                if answer.fault:
                    return answer.fault
                self._right[answer.kind] = answer.text
        return ""

    def begin(self, routes: list[Route], per_second: float, tokens: int) -> None:
        """Requests arrive on time however the last ones fare, as real callers' do."""
        self._arrivals = self.spawn(self._arrive(routes, per_second, tokens))

    async def finish(self, patience_s: float) -> None:
        """No more arrive. An answer that is still open after the wait is lost."""
        if self._arrivals is not None:
            self._arrivals.cancel()
        until_s = self._loop.time() + patience_s
        while self._open and self._loop.time() < until_s:
            await asyncio.sleep(0.05)
        for answer in list(self._open):
            self._judge(answer)

    @property
    def troubled_s(self) -> float:
        """The last time that a caller was kept waiting, or got an error or a wrong answer."""
        return max([self._troubled_s, *map(self._trouble_s, self._open)])

    async def _arrive(self, routes: list[Route], per_second: float, tokens: int) -> None:
        due_s = self._loop.time()
        for route in itertools.cycle(routes):
            if len(self._open) < _MOST_OPEN:
                self.spawn(self._steady(route, tokens))
            due_s += 1 / per_second
            await asyncio.sleep(max(0, due_s - self._loop.time()))

    async def _steady(self, route: Route, tokens: int) -> None:
        answer = Answer(route, self._pause_s)
        self._open[answer] = None
        await self._stream(answer, route, tokens)
        if answer in self._open:
            self._judge(answer)

    async def _stream(self, answer: Answer, route: Route, tokens: int) -> None:
        # The seed changes no text, but keeps the gateway from taking these for one request.
        fields = {"stream": True, "seed": next(self._numbers)}
        body = self._body(route.model, "Say" + " word" * route.words, tokens, **fields)
        await answer.get(self._pool, self._headers, body, is_stream=True)

    def _judge(self, answer: Answer) -> None:
        del self._open[answer]
        self.answers += 1
        self.longest_wait_s = max(self.longest_wait_s, answer.wait_s)
        self._troubled_s = max(self._troubled_s, self._trouble_s(answer))
        is_wrong = self._checks_text and answer.text != self._right[answer.kind]
        if cause := answer.fault or (is_wrong and WRONG):
            self.lost[cause] += 1
            self._troubled_s = self._loop.time()

    def _trouble_s(self, answer: Answer) -> float:
        now = self._loop.time()
        if answer.ended_s is None and answer.text and now - answer.last_token_s > self._pause_s:
            return now
        if answer.paused_until_s is not None:
            return answer.paused_until_s
        return answer.sent_s + answer.wait_s if answer.wait_s > LONGEST_WAIT_S else 0.0

    @staticmethod
    def _body(model: str, text: str, tokens: int, **fields: object) -> bytes:
        messages = [{"role": "user", "content": text}]
        body = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0}
        return msgspec.json.encode(body | {k: v for k, v in fields.items() if v is not None})
