"""A simulated engine on a port, in the running event loop: start it, break it, kill it."""

import asyncio
import contextlib
import socket
import ssl
from functools import partial
from os import PathLike
from typing import Self

from backstay.records.problem import Problem
from backstay.sim.connection import Connection, Request
from backstay.sim.engine import SimStats
from backstay.sim.faults import Fault, parse_fault
from backstay.sim.router import Router
from backstay.sim.settings import SimSettings

MAX_CONNECTIONS = 20_000
_FLUSH_S = 0.05

File = str | PathLike[str]


class SimServer:
    def __init__(
        self,
        settings: SimSettings,
        host: str = "127.0.0.1",
        port: int = 0,
        ssl_certfile: File | None = None,
        ssl_keyfile: File | None = None,
    ) -> None:
        self.settings = settings
        self.host = host
        self.port = port
        self._tls = _tls_context(ssl_certfile, ssl_keyfile)
        self._router = Router(settings, self._die)
        self._has_lived = False
        self._socket: socket.socket | None = None
        self._listener: asyncio.Server | None = None
        self._loading: asyncio.Task[None] | None = None
        self._connections: set[Connection] = set()
        self._stopped = asyncio.Event()
        self._all_closed = asyncio.Event()
        self._all_closed.set()

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self._tls else 'http'}://{host}:{self.port}"

    @property
    def last_request(self) -> Request | None:
        """The latest request on an inference route, as it arrived."""
        return self._router.last_request

    def stats(self) -> SimStats:
        return self._router.engine.stats()

    def set_fault(self, name: str, /, **options: object) -> None:
        """Replaces the fault before it."""
        self._router.set_fault(parse_fault(name, options))

    def clear_fault(self) -> None:
        self._router.set_fault(Fault())

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Start, or start again on the same port with an empty cache and counters at zero."""
        if self._socket is not None:
            return
        self._socket = self._bind()
        self.port = self._socket.getsockname()[1]
        if self._has_lived:
            fault, self._router = self._router.engine.fault, Router(self.settings, self._die)
            self._router.set_fault(fault)
        self._has_lived = True
        self._stopped.clear()
        if self.settings.load_s and self._router.dialect.loading is None:
            # A port that is bound and not listening refuses connections.
            self._loading = asyncio.create_task(self._listen(self._socket, self.settings.load_s))
        else:
            self._router.begin_loading()
            await self._listen(self._socket, 0)

    async def stop(self) -> None:
        """Stop as the dialect does on SIGTERM."""
        self._shut(tell_callers=self._router.engine.fault.name != "hang")
        for connection in list(self._connections):
            connection.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._all_closed.wait(), _FLUSH_S)
        for connection in list(self._connections):
            connection.drop()
        await self._all_closed.wait()

    async def kill(self) -> None:
        """Reset every connection and stop listening, like kill -9."""
        self._die()
        await self._all_closed.wait()

    async def wait_stopped(self) -> None:
        await self._stopped.wait()

    def _bind(self) -> socket.socket:
        sock = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # Accepted sockets inherit this, so a token never waits for the one before it.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.bind((self.host, self.port))
        except (OSError, TypeError) as error:
            sock.close()
            cause = getattr(error, "strerror", None) or error
            raise Problem(
                f"cannot listen on port {self.port} of {self.host!r} ({cause}): "
                "choose another address"
            ) from None
        return sock

    async def _listen(self, sock: socket.socket, delay_s: float) -> None:
        if delay_s:
            await asyncio.sleep(delay_s)
        router = self._router
        accept = partial(
            Connection,
            on_open=partial(self._on_open, router),
            on_request=router.on_request,
            on_lost=partial(self._on_lost, router),
            server_name=router.dialect.server_name,
            idle_timeout_s=self.settings.idle_timeout_s,
        )
        self._listener = await asyncio.get_running_loop().create_server(
            accept, sock=sock, ssl=self._tls, backlog=4096, start_serving=False
        )
        await self._listener.start_serving()

    def _on_open(self, router: Router, connection: Connection) -> None:
        self._connections.add(connection)
        self._all_closed.clear()
        # A handshake can outlast the life that accepted it.
        is_stale = self._socket is None or router is not self._router
        if is_stale or len(self._connections) > MAX_CONNECTIONS:
            connection.reset()

    def _on_lost(self, router: Router, connection: Connection) -> None:
        router.on_lost(connection)
        self._connections.discard(connection)
        if not self._connections:
            self._all_closed.set()

    def _die(self) -> None:
        self._shut(tell_callers=False)
        for connection in list(self._connections):
            connection.reset()

    def _shut(self, *, tell_callers: bool) -> None:
        if self._loading is not None:
            self._loading.cancel()
        if self._listener is not None:
            self._listener.close()
        elif self._socket is not None:
            self._socket.close()
        self._loading = self._listener = self._socket = None
        self._router.stop(tell_callers=tell_callers)
        self.clear_fault()
        self._stopped.set()


def _tls_context(certfile: File | None, keyfile: File | None) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile is not None:
            raise Problem("a TLS key was given without a certificate: give both")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        raise Problem(
            f"cannot load the TLS certificate {str(certfile)!r} ({error.strerror}): "
            "give a PEM certificate and its unencrypted key"
        ) from None
    return context
