"""Decides who may use the admin port."""

import hmac
import ipaddress
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from backstay.config.schema import Config


class Refusal(NamedTuple):
    status: int
    code: str
    message: str


_NEEDS_TOKEN = Refusal(
    401,
    "invalid_api_key",
    "Send the admin token as 'Authorization: Bearer TOKEN'. It is admin.token in the config, "
    "or else the file admin-token in the state folder.",
)
_UNKNOWN_HOST = Refusal(
    403, "forbidden", "This Host is not allowed. Add it to allowed_hosts, or send the admin token."
)
_FOREIGN_ORIGIN = Refusal(403, "forbidden", "Pages from another origin may not use the admin port.")


def refusal(config: Config, method: str, headers: Mapping[str, str]) -> Refusal | None:
    """Why this request is turned away, if it is. The headers' names are in lower case."""
    admin = config.admin
    scheme, _, token = headers.get("authorization", "").partition(" ")
    expected = (admin.token or "").encode()
    if (
        expected
        and scheme.lower() == "bearer"
        and hmac.compare_digest(token.strip().encode(), expected)
    ):
        return None
    open_to_read = admin.listen.is_loopback or admin.allow_unauthenticated
    if not open_to_read or method not in ("GET", "HEAD"):
        return _NEEDS_TOKEN

    # A web page can point a name of its own at loopback, but cannot hide that name.
    allowed = {_name(f"//{name}") for name in config.allowed_hosts} - {""}
    host = headers.get("host", "localhost").lower()
    name = _name(f"//{host}")
    if admin.listen.is_loopback and not (name == "localhost" or name in allowed or _is_ip(name)):
        return _UNKNOWN_HOST
    origin = headers.get("origin")
    if origin is None or origin.lower().partition("://")[2] == host or _name(origin) in allowed:
        return None
    return _FOREIGN_ORIGIN


def _name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
