"""The admin port's charts, fed by the journal and by the gateway's status."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Response

from backstay.config.values import parse_duration
from backstay.console.chart_history import LONGEST_S, Charts, History, PromptLimit
from backstay.console.chart_steps import FLEET, STEP_S, Step, of_batches
from backstay.console.control import Control
from backstay.console.replies import ErrorReply, documented, json_reply
from backstay.records.problem import Problem
from backstay.records.status import GatewayStatus
from backstay.storage import segments
from backstay.storage.journal_reader import JournalReader
from backstay.storage.journal_writer import BATCH_S, HEARTBEAT_S

_WRITTEN_S = HEARTBEAT_S + BATCH_S  # after its end, a step is wholly in the journal
LAG_S = STEP_S + _WRITTEN_S + 0.5  # from the start of a step until it is shown
_PRUNE_EVERY_S = 60.0
_MOST_CONTEXTS = 8

_log = logging.getLogger("backstay.control")


class ChartsFeature:
    def __init__(self, control: Control, clock: Callable[[], float] = time.time) -> None:
        self._control = control
        self._clock = clock
        self._history = History()
        self._reader: JournalReader | None = None
        self._gateway: GatewayStatus | None = None  # its last answer
        self._pruned_s = clock()
        self.router = APIRouter(responses={"4XX": documented(ErrorReply, "Refused.")})

        @self.router.get("/api/charts", responses={200: documented(Charts, "Null is unknown.")})
        async def charts(window: str = "15m", model: str = FLEET) -> Response:
            """Latency, throughput and load over time, for the fleet or for one model."""
            return json_reply(self.charts(window, model))

    async def run(self) -> None:
        await asyncio.gather(self._each_step(self.read_journal), self._each_step(self.sample))

    def charts(self, window: str, model: str) -> Charts:
        """Raises Problem."""
        try:
            window_s = parse_duration(window)
        except ValueError as error:
            raise Problem(f"window: {error}") from None
        if not 60 <= window_s <= LONGEST_S:
            raise Problem("window: write a duration from 1m to 24h")
        known = {*self._history.steps, *self._control.config.models}
        if self._gateway and model not in known.union(own.name for own in self._gateway.models):
            raise Problem("model: none has that name; /api/status lists them")
        return self._history.charts(model, window_s, self._clock() - LAG_S, self._limits(model))

    async def read_journal(self) -> None:
        while found := await asyncio.to_thread(self._read_some):
            self._history.add(found, self._clock())

    async def sample(self) -> None:
        gateway, now = await self._control.ask_gateway(), self._clock()
        if gateway is not None:
            self._gateway = gateway
            self._history.note(gateway, now)
        if abs(now - self._pruned_s) >= _PRUNE_EVERY_S:
            self._pruned_s = now
            self._history.prune(now)

    async def _each_step(self, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await work()
            except (OSError, Problem):
                pass  # the follower tells of a journal that cannot be read
            except Exception:
                _log.exception("could not update the charts")
            await asyncio.sleep(STEP_S - (self._clock() - _WRITTEN_S) % STEP_S + 0.01)

    def _read_some(self) -> dict[tuple[str, int], Step]:
        """It begins a day back, so that a restart keeps what the journal still holds."""
        if self._reader is None:
            journal, from_s = self._control.state.journal, self._clock() - LONGEST_S
            old = (n for n in segments.numbers(journal) if segments.begun_s(n) <= from_s)
            self._reader = JournalReader(journal, first=max(old, default=0))
        while batches := self._reader.read_batches():
            if found := of_batches(batches):
                return found
        return {}

    def _limits(self, model: str) -> list[PromptLimit]:
        config = self._control.config
        named = {f"lane {lane.name}": lane.max_input_tokens for lane in config.lanes}
        named["max_input_tokens"] = config.limits.max_input_tokens
        contexts: dict[str, int] = {}
        for replica in self._gateway.replicas if self._gateway else ():
            for own in replica.models:
                if own.context_tokens and (own.name == model if model else own.parent is None):
                    contexts[own.name] = max(own.context_tokens, contexts.get(own.name, 0))
        for name in sorted(contexts)[:_MOST_CONTEXTS]:
            named[f"context of {name}"] = contexts[name]
        limits = [PromptLimit(name, tokens) for name, tokens in named.items() if tokens]
        return sorted(limits, key=lambda limit: limit.tokens)
