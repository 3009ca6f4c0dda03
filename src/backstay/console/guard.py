"""Decides who may use the admin port."""

import hmac
import ipaddress
from collections.abc import Mapping
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from backstay.config.schema import Config

FILES, ACCESS = "/console/", "/api/access"
Token = Literal["admin", "read"]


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
_READS_ONLY = Refusal(403, "forbidden", "This token only reads. A change needs the admin token.")


def is_public(method: str, path: str) -> bool:
    """The page's own files hold no data, and must load before it can ask for a token."""
    return method == "GET" and (path in ("/", ACCESS) or path.startswith(FILES))


def token_of(config: Config, headers: Mapping[str, str]) -> Token | None:
    scheme, _, sent = headers.get("authorization", "").partition(" ")

    def is_sent(token: str | None) -> bool:
        return bool(token and hmac.compare_digest(sent.strip().encode(), token.encode()))

    if scheme.lower() != "bearer":
        return None
    if is_sent(config.admin.token):
        return "admin"
    return "read" if is_sent(config.admin.read_token) else None


def refusal(config: Config, method: str, headers: Mapping[str, str]) -> Refusal | None:
    """Why this request is turned away, if it is. The headers' names are in lower case."""
    admin, is_read = config.admin, method in ("GET", "HEAD")
    if token := token_of(config, headers):
        return None if is_read or token == "admin" else _READS_ONLY
    if not (is_read and (admin.listen.is_loopback or admin.allow_unauthenticated)):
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
