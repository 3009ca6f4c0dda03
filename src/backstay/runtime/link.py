"""The private link over which one process calls another, as for the gateway's status.

The supervisor holds a datagram socket pair, and gives each side one end. To connect, the caller
makes a stream pair and sends one end of it across. So the link has no path: it needs no disk,
meets no limit on a path's length, and no other process can reach it.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

import msgspec

from backstay.records.advice import Advice
from backstay.records.event import Event
from backstay.records.status import GatewayStatus

ANSWER_S = 2.0
MAX_MESSAGE_BYTES = 16 * 2**20
_PARDON = b"pardon "
_EVENT = b"event "

_log = logging.getLogger("backstay.link")


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)


async def answer(
    end: socket.socket,
    status: Callable[[], GatewayStatus],
    advise: Callable[[Advice], None] | None = None,
    pardon: Callable[[str], None] | None = None,
    record: Callable[[Event], None] | None = None,
) -> None:
    """The gateway's side: take any advice that a call brings, and answer with the status."""

    async def reply(message: bytes) -> bytes:
        if message.startswith(_PARDON) and pardon:
            pardon(message.removeprefix(_PARDON).decode(errors="replace"))
        elif message.startswith(_EVENT) and record:
            record(msgspec.json.decode(message.removeprefix(_EVENT), type=Event))
        elif message and advise:
            advise(msgspec.json.decode(message, type=Advice))
        return msgspec.json.encode(status())

    await take_calls(end, reply)


async def ask(
    end: socket.socket, timeout_s: float = ANSWER_S, advice: Advice | None = None
) -> GatewayStatus | None:
    """The control process's side: the status as of now, or `None` if no answer comes."""
    return _status(await call(end, msgspec.json.encode(advice) if advice else b"", timeout_s))


async def ask_pardon(end: socket.socket, fingerprint: str) -> GatewayStatus | None:
    """Take a request out of quarantine. It is no advice, since a restart forgets them all."""
    return _status(await call(end, _PARDON + fingerprint.encode(errors="replace"), ANSWER_S))


async def tell(end: socket.socket, event: Event) -> None:
    """For the timeline. Only the gateway writes the journal."""
    await call(end, _EVENT + msgspec.json.encode(event), ANSWER_S)


def _status(reply: bytes) -> GatewayStatus | None:
    try:
        return msgspec.json.decode(reply, type=GatewayStatus)
    except msgspec.DecodeError:
        return None


async def take_calls(end: socket.socket, reply: Callable[[bytes], Awaitable[bytes]]) -> None:
    """Answer each call in turn, until cancelled."""
    loop = asyncio.get_running_loop()
    called = asyncio.Event()
    end.setblocking(False)
    loop.add_reader(end, called.set)
    try:
        while True:
            await called.wait()
            called.clear()
            try:
                for fd in socket.recv_fds(end, 1, 1)[1]:
                    with socket.socket(fileno=fd) as caller:
                        caller.setblocking(False)
                        async with asyncio.timeout(ANSWER_S):
                            message = await _receive(caller)
                        message = await reply(message)
                        async with asyncio.timeout(ANSWER_S):
                            await loop.sock_sendall(caller, message)
            except (OSError, msgspec.DecodeError):
                continue  # the caller gave up, or died
            except Exception:
                # A fault in reporting must not end the requests that it reports on.
                _log.exception("could not answer a call on the private link")
    finally:
        loop.remove_reader(end)


async def call(end: socket.socket, message: bytes, timeout_s: float) -> bytes:
    """The reply, which is empty if none comes."""
    try:
        end.setblocking(False)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(end, [b"?"], [theirs.fileno()])
            ours.setblocking(False)
            async with asyncio.timeout(timeout_s):
                await asyncio.get_running_loop().sock_sendall(ours, message)
                ours.shutdown(socket.SHUT_WR)
                return await _receive(ours)
    except OSError:
        return b""


async def _receive(sock: socket.socket) -> bytes:
    loop, message = asyncio.get_running_loop(), bytearray()
    while len(message) < MAX_MESSAGE_BYTES and (part := await loop.sock_recv(sock, 2**16)):
        message += part
    return bytes(message)
