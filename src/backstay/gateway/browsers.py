"""What a web page may do with the gateway: CORS, and the guard on a port that needs no key."""

import ipaddress
from functools import lru_cache

from backstay.config.schema import Config
from backstay.gateway.call import Call
from backstay.wire.refusal import Refusal

_EXPOSED = (
    b"access-control-expose-headers: x-request-id, retry-after, retry-after-ms, x-should-retry, "
    b"x-backstay-replica, x-backstay-max-output-tokens, x-backstay-observed\r\n"
)


class Browsers:
    def __init__(self, config: Config) -> None:
        self._origins = {origin.lower().rstrip("/").encode() for origin in config.cors.origins}
        self._max_age_s = int(config.cors.max_age)
        self._keyless = not config.tenants
        # A page can reach loopback under its own domain's name, by changing what that resolves to.
        self._checks_host = self._keyless and config.listen.is_loopback
        self._hosts = {b"localhost", *(host.lower().encode() for host in config.allowed_hosts)}

    def screen(self, call: Call) -> None:
        """Raises Refusal."""
        if self._checks_host:
            name = _host_name(call.headers.get(b"host", b"localhost")[:300])
            if name is not None and name not in self._hosts:
                message = "This Host is not allowed. Add its name to the config's allowed_hosts."
                raise Refusal("forbidden", message)
        origin = call.headers.get(b"origin")
        if origin is None:
            return
        if origin.lower() in self._origins or b"*" in self._origins:
            call.reply_headers += b"access-control-allow-origin: %b\r\nvary: origin\r\n" % origin
            call.reply_headers += _EXPOSED
        elif self._keyless or call.method == b"OPTIONS":
            message = "This Origin is not allowed. Add it to the config's cors.origins."
            raise Refusal("forbidden", message)

    def preflight_headers(self, call: Call) -> bytes:
        return (
            b"access-control-allow-methods: GET, POST\r\naccess-control-allow-headers: %b\r\n"
            b"access-control-max-age: %d\r\n"
            % (call.headers.get(b"access-control-request-headers", b"*"), self._max_age_s)
        )


@lru_cache(maxsize=64)
def _host_name(host: bytes) -> bytes | None:
    """The name in a Host header, or None for an IP address."""
    name = host[1:].partition(b"]")[0] if host.startswith(b"[") else host.partition(b":")[0]
    try:
        ipaddress.ip_address(name.decode("latin-1"))
    except ValueError:
        return name.lower()
    return None
