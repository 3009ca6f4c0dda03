"""One HTTP request as it came from a caller, and the budget that all bodies share."""

from collections.abc import Mapping
from types import MappingProxyType

from msgspec import Struct

from backstay.policy.tenant import Tenant
from backstay.wire.apis import Api
from backstay.wire.refusal import Refusal, invalid

_NO_HEADERS: Mapping[bytes, bytes] = MappingProxyType({})
_LARGE_BODY_BYTES = 2**20


class Claims(Struct, frozen=True, gc=False):
    """What a call's headers say. Any may be empty."""

    user: str = ""
    session: str = ""
    passed_on: bytes = b""  # header lines for the engine
    client_retry: int = 0
    traceparent: str = ""
    is_drill: bool = False


NO_CLAIMS = Claims()


class Call(Struct, eq=False, gc=False):
    method: bytes = b""
    path: bytes = b""
    headers: Mapping[bytes, bytes] = _NO_HEADERS  # shared with the connection's like calls
    declared_length: bytes = b""
    body: bytes | bytearray = b""
    held_bytes: int = 0  # its share of the budget
    keep_alive: bool = False
    speaks_chunks: bool = True
    api: Api | None = None
    tenant: Tenant | None = None
    claims: Claims = NO_CLAIMS
    refusal: Refusal | None = None  # met before the request was whole
    reply_headers: bytes = b""


class BodyBudget:
    """Large bodies leave a quarter of it free, so that they cannot shut small requests out.

    Where there are several tenants, none may hold more than half.
    """

    def __init__(self, most_bytes: int, largest_body_bytes: int, *, shared: bool) -> None:
        self.held_bytes = 0
        self.resize(most_bytes, largest_body_bytes, shared=shared)

    def resize(self, most_bytes: int, largest_body_bytes: int, *, shared: bool) -> None:
        self._most_for_one = max(most_bytes // 2, largest_body_bytes) if shared else most_bytes
        self._most = most_bytes
        self._most_for_large = max(most_bytes * 3 // 4, largest_body_bytes)

    def take(self, call: Call, size: int) -> None:
        """Raises Refusal."""
        most = self._most_for_large if call.held_bytes + size > _LARGE_BODY_BYTES else self._most
        tenant = call.tenant
        if tenant is None:
            raise invalid("This route takes no body.")
        if self.held_bytes + size > most or tenant.body_bytes + size > self._most_for_one:
            message = "The gateway is holding as many request bodies as it can. Try again shortly."
            raise Refusal("overloaded", message, retry_after_s=1)
        self.held_bytes += size
        tenant.body_bytes += size
        call.held_bytes += size

    def free(self, call: Call) -> None:
        self.held_bytes -= call.held_bytes
        if call.tenant is not None:
            call.tenant.body_bytes -= call.held_bytes
        call.held_bytes = 0
        call.body = b""
