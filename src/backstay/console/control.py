"""What the control process's features share, and the job that keeps its ledger level."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from prometheus_client.core import Metric
from sqlalchemy import Connection

from backstay.backends.database import Database, Unusable
from backstay.config.schema import Config
from backstay.ledger import intake, retention
from backstay.ledger.store import open_ledger
from backstay.records.problem import Problem
from backstay.records.status import GatewayStatus
from backstay.storage.state import StateFolder

POLL_S = 1.0
WAIT_S = 8.0  # for a disk that hangs
_CLOSE_S = 2.0
_PRUNE_EVERY_S = 60.0
_READS_AT_ONCE = 16

_Result = TypeVar("_Result")
_log = logging.getLogger("backstay.control")


class Control:
    def __init__(
        self,
        config: Config,
        state: StateFolder,
        secret: bytes,
        ask_gateway: Callable[[], Awaitable[GatewayStatus | None]],
    ) -> None:
        self.config = config  # a reload replaces it
        self.state = state
        self.secret = secret
        self.ask_gateway = ask_gateway
        self.warnings: dict[str, str] = {}  # for `status`, by whoever raised them
        self.collectors: list[Callable[[], Awaitable[Iterable[Metric]]]] = []  # for /metrics
        self.openings = 0  # of the ledger; a new one lacks what features had stored
        self._database: Database | None = None
        self._taking = asyncio.Lock()
        self._threads = asyncio.Semaphore(4)

    def warn(self, source: str, warning: str) -> None:
        """An empty warning clears the source's last."""
        if warning and warning != self.warnings.get(source):
            _log.warning("%s", warning)
        if warning:
            self.warnings[source] = warning
        else:
            self.warnings.pop(source, None)

    async def read(self, query: Callable[[Connection], _Result]) -> _Result:
        """In a thread, on one snapshot of the ledger. Raises Unusable."""
        return await self._run(query, writes=False)

    async def write(self, change: Callable[[Connection], _Result]) -> _Result:
        """In a thread, as one transaction. Raises Unusable."""
        return await self._run(change, writes=True)

    async def catch_up(self) -> None:
        """Take in all that the journal holds now. A failure shows as a gap, and as a warning."""
        try:
            async with asyncio.timeout(WAIT_S), self._taking:
                while not await self._in_thread(self._take_some):
                    pass
        except Problem as problem:
            self.warn("ledger", str(problem))
        except TimeoutError:
            self.warn("ledger", "the ledger is behind the journal; its disk is slow or hangs")
        else:
            self.warn("ledger", "")

    async def keep_ledger(self) -> None:
        try:
            await self._keep_level()
        finally:
            # Until it is closed, the newest of the ledger is in SQLite's log and not in its file.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_S):
                    await self.catch_up()
                    if self._database is not None:
                        await self._in_thread(self._database.close)

    async def _keep_level(self) -> None:
        prune_s = 0.0
        while True:
            await self.catch_up()
            if (database := self._database) and time.monotonic() >= prune_s:
                is_done = await self._prune(database)
                prune_s = time.monotonic() + is_done * _PRUNE_EVERY_S
            await asyncio.sleep(POLL_S)

    async def _prune(self, database: Database) -> bool:
        try:
            return await self._in_thread(
                lambda: retention.prune(database, self.config.ledger, time.time())
            )
        except Problem:
            return True  # the next write will say why

    def _take_some(self) -> bool:
        if self._database is not None and self._database.is_moved:
            self._database.close()  # it was moved away, and would take writes that nobody reads
            self._database = None
        if self._database is None:
            self._database = open_ledger(self.state)
            self.openings += 1
        return intake.catch_up(self._database, self.state.journal, _READS_AT_ONCE)

    async def _run(self, work: Callable[[Connection], _Result], *, writes: bool) -> _Result:
        if self._database is None:
            await self.catch_up()
        if (database := self._database) is None:
            raise Unusable(self.warnings.get("ledger", "the ledger is not open yet"))

        def transact() -> _Result:
            with database.writing() if writes else database.reading() as connection:
                return work(connection)

        try:
            async with asyncio.timeout(WAIT_S):
                return await self._in_thread(transact)
        except TimeoutError:
            raise Unusable(f"the ledger did not answer within {WAIT_S:g} s") from None

    async def _in_thread(self, work: Callable[[], _Result]) -> _Result:
        """A thread that hangs keeps its place, so a hung disk cannot collect them."""
        await self._threads.acquire()
        done = asyncio.get_running_loop().run_in_executor(None, work)
        done.add_done_callback(self._free_thread)
        return await asyncio.shield(done)

    def _free_thread(self, done: asyncio.Future[Any]) -> None:
        self._threads.release()
        if not done.cancelled():
            done.exception()  # whoever waited may have given up
