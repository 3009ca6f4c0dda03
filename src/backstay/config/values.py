"""The config's scalar types: durations, sizes, addresses, names and URLs."""

import ipaddress
import math
import re
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 2**10, "mb": 2**20, "gb": 2**30}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}
_QUANTITY = re.compile(r"\s*(\d+(?:\.\d*)?(?:e-?\d+)?|\.\d+)\s*([a-z]*)\s*")


def _quantity(value: object, units: dict[str, float] | dict[str, int], example: str) -> float:
    match = _QUANTITY.fullmatch(str(value).lower())
    if not match or match[2] not in units or not 0 < float(match[1]) < 1e15:
        raise ValueError(f"write a positive {example}")
    return float(match[1]) * units[match[2]]


def parse_duration(value: object) -> float:
    return _quantity(value, _SECONDS, "duration, such as 250ms, 30s, 5m, 1h or 30d")


def parse_size(value: object) -> int:
    return math.ceil(_quantity(value, _BYTES, "size, such as 64KB, 32MB or 1GB"))


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(value: object) -> Address:
    """Read `HOST:PORT`. A bare port is on loopback, and port 0 is any free one."""
    host, _, port = str(value).strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 65536) or re.search(r"[/\s]", host):
        raise ValueError("write HOST:PORT, such as 127.0.0.1:8080")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


def parse_url(value: str) -> str:
    """An engine's base URL, without a trailing `/` or `/v1`."""
    mend = "write a URL such as http://127.0.0.1:8000"
    try:
        parts = urlsplit(value.strip())
        port = parts.port
    except ValueError:
        raise ValueError(mend) from None
    if parts.username or parts.password:
        raise ValueError("leave credentials out of the URL, and set api_key")
    if parts.scheme not in ("http", "https") or not parts.hostname or port == 0:
        raise ValueError(mend)
    if parts.query or parts.fragment or not re.fullmatch(r"[!-~]+", parts.geturl()):
        raise ValueError(mend)
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _printable(value: str) -> str:
    if not value.isprintable() or not 0 < len(value) <= 256:
        raise ValueError("write 1 to 256 printable characters")
    return value


def _secret(value: str) -> str:
    if not re.fullmatch(r"[!-~]+", value.strip()):
        raise ValueError("write one or more ASCII characters, with no spaces")
    return value.strip()


def _header_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", value):
        raise ValueError("write a header's name, such as x-user-id")
    return value.lower()


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


Seconds = Annotated[float, BeforeValidator(parse_duration)]
Bytes = Annotated[int, BeforeValidator(parse_size)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_switch)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Weight = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Listen = Annotated[Address, PlainValidator(parse_address), PlainSerializer(str)]
Url = Annotated[str, AfterValidator(parse_url)]
Name = Annotated[str, AfterValidator(_printable)]
Secret = Annotated[str, AfterValidator(_secret)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
