"""Keeps one child process running, and ends it when told."""

import asyncio
import contextlib
import logging
import socket
import sys
import time

import msgspec
from msgspec.structs import replace

from backstay.runtime.handoff import CONFIG, HURRY, STOP, Handoff, Started

FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 5.0
STEADY_S = 10.0  # a child that lived this long was not in a crash loop
EXIT_S = 8.0  # what a child gets, beyond its grace, before it is killed

_log = logging.getLogger("backstay.serve")


def next_backoff_s(last_s: float, lived_s: float) -> float:
    if lived_s >= STEADY_S:
        return FIRST_BACKOFF_S
    return min(max(2 * last_s, FIRST_BACKOFF_S), MAX_BACKOFF_S)


class Keeper:
    def __init__(self, role: str, handoff: Handoff) -> None:
        self._role = role
        self._handoff = handoff
        self._child: asyncio.subprocess.Process | None = None
        self._orders: asyncio.StreamWriter | None = None
        self._stopping = asyncio.Event()
        self._verdict: asyncio.Future[str] | None = None  # on a config that was offered
        # The first word on whether it can start at all.
        self.started: asyncio.Future[Started] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Run the child again and again, until `stop`."""
        backoff_s = 0.0
        while not self._stopping.is_set():
            began_s = time.monotonic()
            try:
                ending = await self._run_once()
            except OSError as error:
                ending = f"could not be run: {error.strerror}"
                self._settle(Started(f"the {self._role} process {ending}"))
            backoff_s = next_backoff_s(backoff_s, time.monotonic() - began_s)
            if not self._stopping.is_set():
                _log.error("the %s process %s; restarting in %g s", self._role, ending, backoff_s)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff_s)

    async def offer(self, config_json: str) -> str:
        """Why the child refuses a new config. If it does not, its successors get it too."""
        if self._send_config(config_json):
            self._verdict = asyncio.get_running_loop().create_future()
            if problem := await self._verdict:
                return problem
        self._handoff = replace(self._handoff, config_json=config_json)
        return ""

    def impose(self, config_json: str) -> None:
        """Give a new config to a child that has no say in it, and to its successors."""
        self._handoff = replace(self._handoff, config_json=config_json)
        self._send_config(config_json)

    def _send_config(self, config_json: str) -> bool:
        if self._orders is None or self._orders.is_closing():
            return False
        self._orders.write(CONFIG + config_json.encode() + b"\n")
        return True

    def stop(self, grace_s: float) -> None:
        self._order(STOP, grace_s)

    def hurry(self) -> None:
        self._order(HURRY, 0)

    def _order(self, order: bytes, grace_s: float) -> None:
        self._stopping.set()
        if self._orders and not self._orders.is_closing():
            self._orders.write(order)
        asyncio.get_running_loop().call_later(grace_s + EXIT_S, self._kill)

    def _kill(self) -> None:
        if self._child and self._child.returncode is None:
            _log.error("the %s process did not stop; killing it", self._role)
            with contextlib.suppress(ProcessLookupError):
                self._child.kill()

    async def _run_once(self) -> str:
        """Run the child until it exits, and say how it did."""
        ours, theirs = socket.socketpair()
        with theirs:
            reports, orders = await asyncio.open_unix_connection(sock=ours, limit=2**20)
            orders.write(msgspec.json.encode(self._handoff) + b"\n")
            self._orders = orders
            try:
                if self._stopping.is_set():
                    return "was not needed"
                self._child = child = await self._spawn(theirs.fileno())
                theirs.close()
                problem = await self._read_report(reports)
                await self._read_verdicts(reports)
                status = await child.wait()
            finally:
                orders.close()
                self._judge(f"the {self._role} process ended before it took the config; try again")
        if status and not problem and self._stopping.is_set():
            _log.error("the %s process did not stop cleanly (status %d)", self._role, status)
        if status < 0:
            return f"was killed by signal {-status}"
        self._settle(Started(f"the {self._role} process exited with status {status} as it started"))
        return f"could not start: {problem}" if problem else f"exited with status {status}"

    async def _spawn(self, lifeline_fd: int) -> asyncio.subprocess.Process:
        # -P keeps the working directory off the import path.
        command = [sys.executable, "-P", "-m", "backstay.runtime.child", self._role]
        handoff = self._handoff
        fds = (lifeline_fd, handoff.listener_fd, handoff.link_fd, handoff.supervisor_fd)
        return await asyncio.create_subprocess_exec(
            *command,
            str(lifeline_fd),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[fd for fd in fds if fd is not None],
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )

    async def _read_report(self, reports: asyncio.StreamReader) -> str:
        try:
            started = msgspec.json.decode(await reports.readline(), type=Started)
        except (OSError, ValueError, msgspec.DecodeError):
            return ""  # it died first
        self._settle(started)
        return started.problem

    async def _read_verdicts(self, reports: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            async for line in reports:
                self._judge(msgspec.json.decode(line, type=Started).problem)

    def _judge(self, problem: str) -> None:
        if self._verdict and not self._verdict.done():
            self._verdict.set_result(problem)

    def _settle(self, started: Started) -> None:
        if not self.started.done():
            self.started.set_result(started)
