"""A helper process for work too slow for the event loop.

A thread would not do, since parsing JSON holds the interpreter's lock. A process pool would copy
each body three more times, start a tracker process, and outlive a gateway that was killed.
"""

import asyncio
import contextlib
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from typing import Any, TypeVar, cast

from backstay.gateway.jobs import FRAME

_Result = TypeVar("_Result")


class WorkerFailed(Exception):
    """It died or ran out of time. The next job starts another."""


class Worker:
    def __init__(self) -> None:
        self._process: Process | None = None
        self._lock = asyncio.Lock()
        self._job: asyncio.Task[Any] | None = None

    async def run(
        self, job: Callable[..., _Result], data: bytes | bytearray, *args: object, timeout_s: float
    ) -> _Result:
        """`job(data, *args)`, in the worker. Raises what the job raises, or WorkerFailed."""
        await self._lock.acquire()
        # A job that has begun runs on even if its request leaves, to keep the pipe in step.
        self._job = asyncio.create_task(self._exchange(pickle.dumps((job, args)), data, timeout_s))
        result = await asyncio.shield(self._job)
        if isinstance(result, Exception):
            raise result
        return cast(_Result, result)

    async def close(self) -> None:
        if self._job is not None:
            self._job.cancel()
            await asyncio.wait([self._job])
        await self._kill()

    async def _exchange(self, head: bytes, data: bytes | bytearray, timeout_s: float) -> object:
        try:
            async with asyncio.timeout(timeout_s):
                if self._process is None or self._process.returncode is not None:
                    self._process = await asyncio.create_subprocess_exec(
                        *(sys.executable, "-P", "-m", "backstay.gateway.jobs"),
                        stdin=PIPE,
                        stdout=PIPE,
                        start_new_session=True,  # Ctrl-C must not reach it during a drain
                    )
                stdin, stdout = self._process.stdin, self._process.stdout
                assert stdin is not None and stdout is not None
                stdin.writelines((FRAME.pack(len(head), len(data)), head, data))
                size, _ = FRAME.unpack(await stdout.readexactly(FRAME.size))
                return pickle.loads(await stdout.readexactly(size))
        except (OSError, EOFError, RuntimeError):  # uvloop's word for a closed pipe is the last
            await self._kill()
            return WorkerFailed()
        finally:
            self._lock.release()

    async def _kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
