"""Keeps a tally level with the journal."""

import asyncio
import contextlib
import logging

from backstay.console.tally import Tally
from backstay.records.problem import Problem
from backstay.storage.journal_reader import JournalReader

POLL_S = 1.0
CATCH_UP_S = 2.0

_log = logging.getLogger("backstay.control")


class Follower:
    def __init__(self, reader: JournalReader) -> None:
        self._reader = reader
        self._tally = Tally()
        self._asked = asyncio.Event()
        self._level = asyncio.Event()
        self.fault = ""  # why the last read failed, until one succeeds

    async def run(self) -> None:
        while True:
            level, self._level = self._level, asyncio.Event()
            self._asked.clear()
            await self._catch_up()
            level.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self._asked.wait()

    async def tally(self) -> Tally | None:
        """The counts as of this call, or `None` if the journal cannot be read that far in time.

        Partial counts, after a restart, would look to Prometheus like a reset and then a surge.
        """
        self._asked.set()
        try:
            async with asyncio.timeout(CATCH_UP_S):
                await self._level.wait()
        except TimeoutError:
            return None
        return None if self.fault else self._tally

    @property
    def damaged(self) -> int:
        return self._reader.damaged

    async def _catch_up(self) -> None:
        try:
            # In a thread, so that the admin port still answers while a disk hangs.
            while batch := await asyncio.to_thread(self._reader.read):
                self._tally.add(batch)
        except (OSError, Problem) as error:
            fault = f"cannot read the journal: {error}"
            if fault != self.fault:
                _log.warning("%s", fault)
            self.fault = fault
        else:
            self.fault = ""
