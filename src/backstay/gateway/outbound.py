"""What goes upstream: the caller's fields as they came, less what is the gateway's to set."""

import hmac

from msgspec import Raw
from msgspec.json import encode

from backstay.gateway.call import Call
from backstay.wire.body import Body

# No other header is passed on: some steer an engine, and the caller's key must stay here.
_PASSED_ON = frozenset(
    (b"anthropic-version", b"anthropic-beta", b"openai-beta", b"traceparent", b"tracestate")
)


class Outbound:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def build(self, call: Call, body: Body, model: str) -> tuple[bytes, bytes]:
        """The extra header lines, and the JSON."""
        assert call.tenant is not None
        fields = body.fields
        if body.model != model:
            fields = fields | {"model": Raw(encode(model))}
        if "cache_salt" in fields and bytes(fields["cache_salt"]) != b"null":
            # A caller may divide its own prefix cache, but not guess its way into another's.
            claim = b"%b\n%b" % (call.tenant.name.encode(), bytes(fields["cache_salt"]))
            salt = hmac.digest(self._secret, claim, "sha256").hex()
            fields = fields | {"cache_salt": Raw(encode(salt))}
        if call.tenant.models is not None and "lora" in fields:
            # llama.cpp picks adapters by this field, past the tenant's list of models.
            fields = {name: raw for name, raw in fields.items() if name != "lora"}
        headers = b""
        if not _PASSED_ON.isdisjoint(call.headers):
            passed = (line for line in call.headers.items() if line[0] in _PASSED_ON)
            headers = b"".join(b"%b: %b\r\n" % line for line in passed)
        return headers, encode(fields)
