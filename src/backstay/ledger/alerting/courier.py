"""Delivers a book's messages, and keeps the book on disk so that a restart repeats none."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from backstay.config.alerts import HEARTBEAT, Alerts
from backstay.ledger.alerting import posting
from backstay.ledger.alerting.book import LONGEST_WAIT_S, MOST_TRIES, Book, Message
from backstay.records.alert import Alert, Condition
from backstay.records.problem import Problem
from backstay.storage import alerts as stored

DISK_WAIT_S = 2.0

_log = logging.getLogger("backstay.alerts")


class Courier:
    def __init__(
        self, config: Callable[[], Alerts], path: Path | None, clock: Callable[[], float]
    ) -> None:
        self.book = Book()
        self.disk_fault = ""
        self._config = config
        self._path = path
        self._clock = clock
        self._changed = asyncio.Event()
        self._tried = asyncio.Condition()
        self._busy: set[str] = set()  # receivers: a slow one holds up no other
        # A thread of its own, since a hung disk may hold all of the loop's.
        self._disk = ThreadPoolExecutor(1, "alerts")
        self._writing: asyncio.Future[None] | None = None
        self._stored = stored.encode([])

    async def load(self) -> None:
        """Without its file it starts afresh: a repeated alert is better than none."""
        if self._path:
            try:
                async with asyncio.timeout(DISK_WAIT_S):
                    loop = asyncio.get_running_loop()
                    self.book = Book(
                        await loop.run_in_executor(self._disk, stored.load, self._path)
                    )
            except (Problem, TimeoutError) as error:
                _log.warning("past alerts are forgotten: %s", str(error) or "the disk hangs")

    async def update(
        self, holding: Iterable[Condition], keeps: Callable[[Alert], bool] = lambda alert: False
    ) -> list[Alert]:
        changed = self.book.update(self._config(), holding, self._clock(), keeps)
        for alert in changed:
            if alert.recipient != HEARTBEAT:
                status = "firing" if alert.resolved_s is None else "resolved"
                _log.warning("alert %s %s: %s", alert.name, status, alert.summary)
        await self._store()
        self._changed.set()
        return changed

    async def tried(self, alert: Alert) -> None:
        """Wait until each of its receivers has been tried."""
        async with self._tried:
            await self._tried.wait_for(
                lambda: all(d.settled or d.error for d in alert.deliveries.values())
            )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._changed.clear()
                now, wait_s = self._clock(), math.inf
                for message in sorted(self.book.owed(self._config()), key=lambda m: m.due_s):
                    if message.receiver in self._busy:
                        continue
                    # Further off than any wait means that the clock was set back.
                    if 0 < message.due_s - now <= 2 * max(LONGEST_WAIT_S, message.repeat_s or 0):
                        wait_s = min(wait_s, message.due_s - now)
                    else:
                        self._busy.add(message.receiver)
                        tasks.create_task(self._deliver(message))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if wait_s == math.inf else wait_s):
                        await self._changed.wait()

    async def _deliver(self, message: Message) -> None:
        name, alert = message.receiver, message.alert
        try:
            error = await posting.post(self._config().receivers[name], message, self._clock())
        except Exception as bug:  # its text may hold the URL
            error = f"it could not be sent ({type(bug).__name__})"
        if error and error != alert.deliveries[name].error:
            _log.warning("receiver %s did not take %s: %s", name, alert.name, error)
        if self.book.settle(message, error, self._clock()):
            _log.error("gave up sending %s to %s after %d tries", alert.name, name, MOST_TRIES)
        await self._store()
        self._busy.discard(name)
        self._changed.set()
        async with self._tried:
            self._tried.notify_all()

    async def _store(self) -> None:
        """One write at a time, and none that delivery waits long for."""
        if not self._path:
            return
        deadline_s = time.monotonic() + DISK_WAIT_S
        while (content := stored.encode(self.book.alerts)) != self._stored:
            if self._writing is None or self._writing.done():
                loop = asyncio.get_running_loop()
                self._writing = loop.run_in_executor(self._disk, self._write, self._path, content)
            done, _ = await asyncio.wait([self._writing], timeout=deadline_s - time.monotonic())
            if not done:
                self.disk_fault = f"writing {self._path} hangs; a restart may repeat alerts"
            if self.disk_fault:
                return

    def _write(self, path: Path, content: bytes) -> None:
        try:
            stored.store(path, content)
        except Problem as problem:
            self.disk_fault = str(problem)
        else:
            self._stored, self.disk_fault = content, ""
