"""The slow ways to size a prompt, off the event loop: a worker, a tokenizer or the engine."""

import asyncio
import contextlib
import logging

from msgspec import Raw
from msgspec.json import encode

from backstay.config.schema import Config
from backstay.engines.detect import DIALECTS
from backstay.engines.dialect import NotReady
from backstay.gateway import jobs
from backstay.gateway.fleet import Fleet, Link
from backstay.gateway.turns import Turns
from backstay.gateway.worker import Worker, WorkerFailed
from backstay.policy.catalog import Model
from backstay.policy.sizing import Size, SizeRules, counted, estimated
from backstay.policy.ticket import Ticket
from backstay.records.problem import Problem
from backstay.wire import body as wire_body
from backstay.wire.apis import COUNT_MESSAGES, Api
from backstay.wire.body import Body
from backstay.wire.lenient import loads
from backstay.wire.refusal import Refusal

INLINE_BYTES = 64 * 2**10  # a larger body is read in a worker
_SHORT_BYTES = 16 * 2**10
_READ_TIMEOUT_S = 30.0
_LOAD_TIMEOUT_S = 120.0
_RELOAD_S = 60.0

log = logging.getLogger("backstay.gateway")


class _Track:
    """Short prompts have a track of their own, and so never wait for a long one's count."""

    def __init__(self, at_once: int, timeout_s: float, ageing_s: float) -> None:
        self.turns = Turns(at_once, ageing_s)
        self.timeout_s = timeout_s
        self.worker = Worker()
        self.tokenizers: set[str] = set()  # those that the worker has loaded


class Sizer:
    def __init__(self, config: Config, rules: SizeRules, fleet: Fleet) -> None:
        ageing_s = config.priority_ageing
        self._rules = rules
        self._fleet = fleet
        self._reader, self._reading = Worker(), Turns(1, ageing_s)
        self._short, self._long = _Track(16, 2.0, ageing_s), _Track(2, 15.0, ageing_s)
        self._tokenizers = {own.tokenizer for own in config.models.values() if own.tokenizer}
        self._loading: asyncio.Task[None] | None = None
        self.warnings: dict[str, str] = {}  # by tokenizer

    def start(self) -> None:
        self._loading = asyncio.create_task(self._keep_loaded())

    def reconfigure(self, config: Config, rules: SizeRules, priorities: dict[str, int]) -> None:
        self._rules = rules
        for turns in (self._reading, self._short.turns, self._long.turns):
            turns.reconfigure(config.priority_ageing, priorities)
        tokenizers = {own.tokenizer for own in config.models.values() if own.tokenizer}
        if tokenizers != self._tokenizers and self._loading is not None:
            self._tokenizers, self.warnings = tokenizers, {}
            self._loading.cancel()
            self.start()

    async def stop(self) -> None:
        if self._loading is not None:
            self._loading.cancel()
        for worker in (self._reader, self._short.worker, self._long.worker):
            await worker.close()

    async def read(self, ticket: Ticket, api: Api, data: bytes | bytearray) -> Body:
        """Raises Refusal."""
        try:
            async with self._reading.take(ticket, len(data)):
                body, places = await self._reader.run(
                    jobs.read, data, api.path, timeout_s=_READ_TIMEOUT_S
                )
        except WorkerFailed:
            message = "The gateway could not read so large a body just now. Try again shortly."
            raise Refusal("overloaded", message, retry_after_s=1) from None
        view = memoryview(data)
        body.fields.update({name: Raw(view[place]) for name, place in places.items()})
        return body

    async def count(self, ticket: Ticket, api: Api, body: Body, model: Model) -> Size:
        """By the model's tokenizer if it has one, else by an engine, else by the estimate."""
        track = self._short if body.estimate.ceiling <= _SHORT_BYTES else self._long
        is_chat = wire_body.is_chat(api, body)
        async with track.turns.take(ticket, body.estimate.likely):
            if api.shape != "anthropic" and (
                size := await self._by_tokenizer(track, body, model, is_chat)
            ):
                return size
            if link := self._least_busy(ticket, body, model):
                with contextlib.suppress(OSError, NotReady, WorkerFailed):
                    async with asyncio.timeout(track.timeout_s):
                        if size := await self._by_engine(link, api, body, model, is_chat):
                            return size
            if api.shape == "anthropic" and (
                size := await self._by_tokenizer(track, body, model, False)
            ):
                return size
        return estimated(body, model)

    async def _by_tokenizer(
        self, track: _Track, body: Body, model: Model, is_chat: bool
    ) -> Size | None:
        if model.tokenizer not in track.tokenizers:
            return None
        try:
            tokens, templated = await track.worker.run(
                jobs.count, encode(body.fields), model.tokenizer, is_chat, timeout_s=track.timeout_s
            )
        except WorkerFailed:
            track.tokenizers.clear()
            return None
        except RuntimeError:  # the tokenizer cannot take this text, and the engine may
            return None
        return counted(body, model, tokens, "tokenizer", templated=templated)

    async def _by_engine(
        self, link: Link, api: Api, body: Body, model: Model, is_chat: bool
    ) -> Size | None:
        dialect, fetch = DIALECTS[link.engine or "openai"], link.pool.fetch
        tokens = None
        # An engine would download and decode a prompt's pictures to count them.
        if is_chat and not body.estimate.media:
            tokens = await dialect.count_chat(fetch, model.name, body.fields)
        elif api.shape == "anthropic" and not body.estimate.media:
            fields = body.fields | {"model": Raw(encode(model.name))}
            reply = await fetch(COUNT_MESSAGES.path.decode(), encode(fields))
            with contextlib.suppress(ValueError, TypeError, KeyError):
                tokens = int(loads(reply.body)["input_tokens"]) if reply.status == 200 else None
        if tokens is not None:
            return counted(body, model, tokens, "engine", templated=True)
        data = encode(body.fields)
        if len(data) <= INLINE_BYTES:
            text = jobs.flatten(data)
        else:
            text = await self._reader.run(jobs.flatten, data, timeout_s=_READ_TIMEOUT_S)
        tokens = await dialect.count_text(fetch, model.name, Raw(text))
        return None if tokens is None else counted(body, model, tokens, "engine", templated=False)

    def _least_busy(self, ticket: Ticket, body: Body, model: Model) -> Link | None:
        """Of the lane that the prompt will probably take, so that a pool's isolation holds."""
        replicas = model.by_lane[self._rules.lane(estimated(body, model))]
        ready = [
            r for r in replicas if r.state == "ready" and not (r.exclusions or r in ticket.avoid)
        ]
        return self._fleet.links[min(ready, key=lambda r: r.tokens)] if ready else None

    async def _keep_loaded(self) -> None:
        """Engines count meanwhile, so a slow download or a bad name refuses nobody."""
        with contextlib.suppress(WorkerFailed):
            await self._reader.run(jobs.ping, b"", timeout_s=_READ_TIMEOUT_S)
        while self._tokenizers:
            for track in (self._short, self._long):
                for name in self._tokenizers - track.tokenizers:
                    await self._load(track, name)
            await asyncio.sleep(_RELOAD_S if self.warnings else 1)

    async def _load(self, track: _Track, name: str) -> None:
        try:
            await track.worker.run(jobs.load, b"", name, timeout_s=_LOAD_TIMEOUT_S)
        except (Problem, WorkerFailed, RuntimeError) as error:
            warning = f"tokenizer {name!r} is not in use: {str(error) or 'it did not load in time'}"
            if self.warnings.get(name) != warning:
                log.warning("%s", warning)
            self.warnings[name] = warning
        else:
            track.tokenizers.add(name)
            self.warnings.pop(name, None)
