"""Binds the listening sockets, and says in one line why one cannot be had."""

import errno
import os
import socket

from backstay.config.values import Address
from backstay.records.problem import Problem

# Callers wait here while the gateway restarts. The kernel lowers it to net.core.somaxconn.
BACKLOG = 4096

_CAUSES = {
    errno.EADDRINUSE: "the port is in use",
    errno.EACCES: "this user may not bind that port",
    errno.EADDRNOTAVAIL: "this machine has no such address",
}


def listen(address: Address, flag: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        # A name with both kinds of address gets IPv4, which every client tries.
        family, _, _, _, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = address.host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(where, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (socket.gaierror, UnicodeError):
        cause = "the host's name is unknown"
    except OSError as error:
        cause = _CAUSES.get(error.errno or 0) or os.strerror(error.errno or 0)
    raise Problem(f"cannot listen on {address}: {cause}; choose another address with {flag}")


def bound(address: Address, sock: socket.socket) -> Address:
    """The address with its real port, which differs if it asked for port 0."""
    return Address(address.host, sock.getsockname()[1])


def reachable(address: Address) -> Address:
    """Where a caller on this machine finds a server that listens on this address."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
    return Address(host, address.port)
