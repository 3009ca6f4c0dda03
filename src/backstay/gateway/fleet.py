"""Keeps what the gateway knows of each replica true: engine, models, readiness and load."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Protocol

import msgspec

from backstay.config.schema import Config
from backstay.config.schema import Replica as ReplicaConfig
from backstay.engines.detect import DIALECTS, detect
from backstay.engines.dialect import NotReady, Reply
from backstay.gateway import events
from backstay.gateway.bugs import log_bug
from backstay.gateway.upstream import Pool, explain
from backstay.policy.replica import Replica
from backstay.policy.scheduler import Scheduler
from backstay.policy.stalls import StallRule
from backstay.records.engine import Description, Load, ServedModel
from backstay.records.event import Event, Level
from backstay.records.status import ReplicaState
from backstay.wire import http

if TYPE_CHECKING:
    from backstay.gateway.attempt import Attempt

POLL_TIMEOUT_S = 5.0
_HURRIED_S = 0.1  # between polls, while capacity is being learned
_POLLS_PER_DESCRIPTION = 5
_REFRESH_WAIT_S = 1.0
_WAITS_FOR_BATCH: dict[str | None, tuple[str, ...]] = {
    "llamacpp": ("/metrics", "/slots"),
    "sglang": ("/v1/loads", "/server_info", "/get_server_info"),
}

log = logging.getLogger("backstay.gateway")


class Link:
    """The way to one replica."""

    def __init__(self, config: ReplicaConfig, replica: Replica) -> None:
        self.config = config
        self.replica = replica
        self.pool = Pool(config)
        self.header = http.header("x-backstay-replica", replica.name)
        self.engine = config.engine
        self.load = Load()
        self.description: Description | None = None  # the last that it gave
        self.reason = "not polled yet"
        self.heard_s = -math.inf  # when it last sent any request anything
        self.described_s = -math.inf
        self.attempts: set[Attempt] = set()  # running on it
        self.finished: Attempt | None = None  # the last that did normally, until the next sweep
        self.answered_s: dict[str, float] = {}  # when it last made tokens, by model
        self.asked_s = math.inf  # when the poll under way began
        self.polled_s = self.down_s = self.lost_s = -math.inf
        self.stall_rule = StallRule()
        self.is_doubted = False
        self.refuses_usage = False  # its engine takes no `stream_options`
        self.tap: Callable[[Attempt], None] | None = None  # shown its next normal finish
        self.outages = 0  # times that it may have restarted
        self.woken = asyncio.Event()

    @property
    def alive_s(self) -> float:
        return max(self.polled_s, self.heard_s)

    async def ask(self, path: str, body: bytes | None) -> Reply:
        # An engine's readings may wait for its batch. Its readiness does not.
        self.asked_s = (
            math.inf if path.startswith(_WAITS_FOR_BATCH.get(self.engine, ())) else monotonic()
        )
        try:
            async with asyncio.timeout(POLL_TIMEOUT_S):
                return await self.pool.fetch(path, body)
        finally:
            self.asked_s = math.inf


class Watcher(Protocol):
    """Follows the replicas that are in a failure domain."""

    def note_poll(self, link: Link) -> None: ...

    def hold(self, replica: Replica, news: Event) -> None: ...


class Fleet:
    def __init__(
        self, config: Config, scheduler: Scheduler, on_change: Callable[[Replica], None]
    ) -> None:
        self.links = {
            replica: Link(own, replica)
            for own, replica in zip(config.replicas, scheduler.replicas, strict=True)
        }
        self.watcher: Watcher | None = None
        self._catalog = scheduler.catalog
        self._on_change = on_change
        self._interval_s = config.poll_interval
        self._tasks: dict[Link, asyncio.Task[None]] = {}
        self._hurried_s = self._refresh_due_s = -math.inf
        self._polled = asyncio.Event()

    def start(self) -> None:
        for link in self.links.values():
            if link not in self._tasks:
                self._tasks[link] = asyncio.create_task(self._watch(link))

    def reconfigure(self, config: Config, links: list[Link]) -> None:
        """`links` holds every link that there is now, and any new ones."""
        self.links = {link.replica: link for link in links}
        if config.poll_interval != self._interval_s:
            self._interval_s = config.poll_interval
            self._wake_all()
        self.start()

    def forget(self, link: Link) -> None:
        self.links = {replica: other for replica, other in self.links.items() if other is not link}
        self._tasks.pop(link).cancel()
        link.replica.state = "down"  # for whoever still holds it
        link.pool.close_idle()

    async def poll_once(self, links: list[Link], timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await asyncio.gather(*map(self._poll, links))

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        self.sweep(math.inf)

    def sweep(self, now: float) -> None:
        for link in self.links.values():
            link.pool.sweep(now)

    def tell(self, replica: Replica, level: Level, line: str) -> None:
        """Tell a replica's failure or recovery, unless it turns out to be its whole domain's."""
        news = events.event("replica", replica.name, line, level)
        if replica.domains and self.watcher:
            self.watcher.hold(replica, news)
        else:
            events.tell(news)

    def hurry(self, now: float) -> None:
        """Requests are waiting: ask the replicas that might take more."""
        if now - self._hurried_s >= _HURRIED_S:
            self._hurried_s = now
            for replica, link in self.links.items():
                if replica.capacity.wants_reading(replica.slots, now):
                    link.woken.set()

    async def refresh(self, found: Callable[[], object]) -> None:
        """Ask every replica for its models now, since an adapter may have just been loaded."""
        now = monotonic()
        if self._refresh_due_s < now:  # else one is already on its way
            # Misspelt names must not turn into a flood of polls.
            self._refresh_due_s = max(now, self._refresh_due_s + 0.25 + len(self.links) / 100)
            wait_s = self._refresh_due_s - now + 0.002  # a timer may fire a millisecond early
            asyncio.get_running_loop().call_later(wait_s, self._wake_all)
        due_s = self._refresh_due_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_WAIT_S):
                while not found() and any(
                    link.described_s < due_s and replica.state in ("ready", "unknown")
                    for replica, link in self.links.items()
                ):
                    await self._polled.wait()

    def _wake_all(self) -> None:
        for link in self.links.values():
            link.woken.set()

    async def _watch(self, link: Link) -> None:
        replica = link.replica
        while True:
            link.woken.clear()
            await self._poll(link)
            self._polled.set()
            self._polled.clear()
            if replica.domains and self.watcher:
                self.watcher.note_poll(link)
            self._on_change(replica)
            await asyncio.sleep(min(_HURRIED_S, self._interval_s))
            if not replica.capacity.wants_reading(replica.slots, monotonic()):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._interval_s - _HURRIED_S):
                        await link.woken.wait()

    async def _poll(self, link: Link) -> None:
        replica, began_s = link.replica, monotonic()
        try:
            if link.engine is None or (replica.state == "down" and not link.config.engine):
                link.engine = await detect(link.ask)  # another may have come up at this address
            dialect = DIALECTS[link.engine]
            if self._needs_description(link, began_s):
                self.describe(link, await dialect.describe(link.ask))
                link.described_s = began_s
            link.load = await dialect.poll(link.ask)
            link.polled_s = monotonic()
        except NotReady as cause:
            self._fail(link, "loading" if cause.loading else "down", str(cause))
        except TimeoutError:
            # A busy replica is not a dead one: a long prefill can hold up its polls.
            link.load = Load()
            if replica.state not in ("ready", "silent"):
                self._set_state(link, "down", "it does not answer")
            elif link.heard_s < began_s:
                self._set_state(link, "silent", "it does not answer polls")
        except ConnectionRefusedError as error:
            self._set_state(link, "down", explain(error))
        except OSError as error:
            self._fail(link, "down", explain(error))
        except Exception as error:
            log_bug(error)
            self._set_state(link, "down", "its reply could not be read")
        else:
            replica.capacity.observe(link.load, replica.peak_slots, replica.tokens, monotonic())
            replica.peak_slots = replica.slots
            self._set_state(link, "ready", "")

    def _fail(self, link: Link, state: ReplicaState, reason: str) -> None:
        """One odd reply does not take a ready replica out. It is asked again at once."""
        if link.replica.state == "ready" and not link.is_doubted:
            link.is_doubted = True
            link.woken.set()
        else:
            self._set_state(link, state, reason)

    def _needs_description(self, link: Link, now: float) -> bool:
        return (
            link.replica.state != "ready"
            or now - link.described_s >= self._interval_s * _POLLS_PER_DESCRIPTION
            or link.described_s < self._refresh_due_s <= now
        )

    def describe(self, link: Link, description: Description) -> None:
        own, replica, link.description = link.config, link.replica, description
        models = {model.name: model for model in description.models}
        if own.models is not None:
            known = {alias: model for model in description.models for alias in model.aliases}
            known |= models
            models = {
                name: ServedModel(name, known[name].context_tokens if name in known else None)
                for name in own.models
            }
        if own.context_tokens:
            models = {
                name: msgspec.structs.replace(model, context_tokens=own.context_tokens)
                for name, model in models.items()
            }
        replica.capacity.describe(description)
        if models != replica.models:
            replica.models = models
            link.answered_s = {k: v for k, v in link.answered_s.items() if k in models}
            self._catalog.rebuild()

    def _set_state(self, link: Link, state: ReplicaState, reason: str) -> None:
        replica = link.replica
        if state != replica.state:
            link.outages += state in ("down", "loading")
            detail = reason or f"{link.engine}, {len(replica.models)} model(s)"
            level: Level = "info" if state == "ready" else "warning"
            line = f"replica {replica.name!r} is {state}: {detail}"
            if replica.state == "unknown" and state == "ready":
                log.info("%s", line)
            else:
                self.tell(replica, level, line)
            if state == "ready" and replica.state in ("down", "loading"):
                replica.breaker.reset()  # its failures were those of the process before it
            elif state in ("down", "loading") and replica.state in ("ready", "silent"):
                link.down_s = monotonic()
        replica.state, link.reason, link.is_doubted = state, reason, False
        if state != "ready":
            link.load = Load()
