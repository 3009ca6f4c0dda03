"""TCP in memory, for the virtual loop: latency, windows, resets, split reads and black holes."""

import asyncio
import errno
import itertools
import random

from tests.support.virtual_loop import current_process

HOST = "127.0.0.1"


class Port:
    """Stands for a bound socket, and for the server that listens on it."""

    def __init__(self, network, number):
        self._network, self.number = network, number
        self.accept = self.process = None

    def getsockname(self):
        return HOST, self.number

    async def start_serving(self):
        pass

    def close(self):
        self.accept = None


class Network:
    def __init__(self, loop):
        self.loop = loop
        self.latency_s = 0.0002  # one way
        self.split_rate = 0  # the chance that a read ends at some byte short of what has come
        self.window_bytes = 64 * 2**10  # what the kernels hold, and again what pauses a writer
        self.random = random.Random(random.getrandbits(64))
        self.open = {}  # every end of a connection that is not yet lost
        self._ports = {}
        self._numbers = itertools.count(8000)

    def bind(self, number=0):
        port = Port(self, number or next(self._numbers))
        port.process = current_process()
        self._ports[port.number] = port
        return port

    async def listen(self, accept, *, sock, ssl=None, **_):
        assert ssl is None, "the virtual network has no TLS"
        sock.accept = accept
        return sock

    async def connect(self, make_protocol, host, port, *, ssl=None):
        assert (host, ssl) == (HOST, None), "the virtual network has one host and no TLS"
        await asyncio.sleep(2 * self.latency_s)
        while (bound := self._ports.get(port)) and bound.process.is_cut_off:
            await asyncio.sleep(1)  # as a SYN is sent again
        protocol = make_protocol()
        return self.join(protocol, port), protocol

    def join(self, protocol, port):
        """Connect at once."""
        bound = self._ports.get(port)
        if bound is None or bound.accept is None:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        near, far = End(self, current_process(), protocol), End(self, bound.process, bound.accept())
        near.peer, far.peer = far, near
        self.loop.call_soon(far.protocol.connection_made, far, context=far.process.context)
        protocol.connection_made(near)
        return near


class End(asyncio.Transport):
    def __init__(self, network, process, protocol):
        self.process, self.protocol, self.peer = process, protocol, None
        self.read_bytes = None  # the most that one read takes
        self._network, self._loop = network, network.loop
        self._inbox = bytearray()  # all that the peer has written and this end has not read
        self._last_word = None  # "fin" or "reset", which follows the inbox
        self._is_due = self._is_paused = self._is_full = False
        self._is_closing = self._is_lost = self._resets = False
        network.open[self] = None

    @property
    def unread_bytes(self):
        return len(self._inbox)

    def get_extra_info(self, name, default=None):
        return {"peername": (HOST, 1), "socket": self}.get(name, default)

    def setsockopt(self, *_):
        """The only option set on a connection is a linger of zero."""
        self._resets = True

    def is_closing(self):
        return self._is_closing

    def get_write_buffer_size(self):
        return max(0, len(self.peer._inbox) - self._network.window_bytes)

    def write(self, data):
        peer = self.peer
        if self._is_closing or not data:
            return
        if peer._is_lost:
            self._hear("reset")
            return
        peer._inbox += data
        peer._wake()
        if not self._is_full and len(peer._inbox) > 2 * self._network.window_bytes:
            self._is_full = True
            self.protocol.pause_writing()

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.peer._hear("fin")

    def pause_reading(self):
        self._is_paused = True

    def resume_reading(self):
        self._is_paused = False
        self._wake()

    def close(self):
        self._is_closing = True
        if not self.get_write_buffer_size():
            self._lose(None)

    def abort(self):
        self._lose(None)

    def _lose(self, error):
        if self._is_lost:
            return
        self._is_lost = self._is_closing = True
        del self.peer._inbox[self._network.window_bytes :]
        self.peer._hear("reset" if self._resets or self._inbox else "fin")
        self._inbox.clear()
        del self._network.open[self]
        self._loop.call_soon(self.protocol.connection_lost, error, context=self.process.context)

    def _hear(self, word):
        self._last_word = "reset" if self._last_word == "reset" else word
        self._wake()

    def _wake(self):
        if not (self._is_due or self._is_lost):
            self._is_due = True
            due_s = self._loop.time() + self._network.latency_s
            self._loop.call_at(due_s, self._read, context=self.process.context)

    def _read(self):
        network, inbox, peer = self._network, self._inbox, self.peer
        for process in (self.process, peer.process):
            if process.is_cut_off:
                process.undelivered.append(self._read_again)
                return
        self._is_due = False
        if self._is_closing:
            if self._last_word and peer._is_lost:
                self._lose(None)
        elif self._is_paused:
            pass
        elif inbox:
            size = min(len(inbox), self.read_bytes or 4 * network.window_bytes)
            if network.split_rate and network.random.random() < network.split_rate:
                size = network.random.randint(1, size)
            data = bytes(inbox[:size])
            del inbox[:size]
            if inbox or self._last_word:
                self._wake()
            if peer._is_full or peer._is_closing:
                self._loop.call_soon(peer._on_room, context=peer.process.context)
            self.protocol.data_received(data)
        elif self._last_word == "reset":
            self._lose(ConnectionResetError(errno.ECONNRESET, "Connection reset by peer"))
        elif self._last_word and not self.protocol.eof_received():
            self.close()

    def _read_again(self):
        self._is_due = False
        self._wake()

    def _on_room(self):
        if self._is_lost or self.get_write_buffer_size():
            return
        if self._is_full:
            self._is_full = False
            self.protocol.resume_writing()
        if self._is_closing:
            self._lose(None)
