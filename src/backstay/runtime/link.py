"""The private link over which the control process asks the gateway for its status.

The supervisor holds a datagram socket pair, and gives each child one end. To connect, the control
process makes a stream pair and sends one end of it across. So the link has no path: it needs no
disk, meets no limit on a path's length, and no other process can reach it.
"""

import asyncio
import logging
import socket
from collections.abc import Callable

import msgspec

from backstay.records.status import GatewayStatus

ANSWER_S = 2.0
MAX_STATUS_BYTES = 16 * 2**20

_log = logging.getLogger("backstay.gateway")


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)


async def answer(end: socket.socket, status: Callable[[], GatewayStatus]) -> None:
    """The gateway's side: answer each call in turn, until cancelled."""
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
                    with socket.socket(fileno=fd) as call:
                        call.setblocking(False)
                        reply = msgspec.json.encode(status())
                        await asyncio.wait_for(loop.sock_sendall(call, reply), ANSWER_S)
            except OSError:
                continue  # the caller gave up, or died
            except Exception:
                # A fault in reporting must not end the requests that it reports on.
                _log.exception("could not report the gateway's status")
    finally:
        loop.remove_reader(end)


async def ask(end: socket.socket, timeout_s: float = ANSWER_S) -> GatewayStatus | None:
    """The control process's side: the status as of now, or `None` if no answer comes."""
    loop = asyncio.get_running_loop()
    reply = bytearray()
    try:
        end.setblocking(False)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(end, [b"?"], [theirs.fileno()])
            ours.setblocking(False)
            async with asyncio.timeout(timeout_s):
                while len(reply) < MAX_STATUS_BYTES and (part := await loop.sock_recv(ours, 2**16)):
                    reply += part
        return msgspec.json.decode(reply, type=GatewayStatus)
    except (OSError, msgspec.DecodeError):
        return None
