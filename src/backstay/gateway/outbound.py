"""What goes upstream: the caller's fields as they came, less what is the gateway's to set."""

import hmac

from msgspec import Raw
from msgspec.json import encode

from backstay.gateway.call import Call
from backstay.policy.tenant import Tenant
from backstay.wire.body import Body

# No other header is passed on: some steer an engine, and the caller's key must stay here.
_PASSED_ON = frozenset(
    (b"anthropic-version", b"anthropic-beta", b"openai-beta", b"traceparent", b"tracestate")
)


def passed_on(call: Call) -> bytes:
    return b"".join(b"%b: %b\r\n" % line for line in call.headers.items() if line[0] in _PASSED_ON)


class Outbound:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def build(self, call: Call, body: Body, model: str) -> bytes:
        assert call.tenant is not None
        # Written out again, a body has one `model`, whichever of two an engine would have read.
        if body.model == model and isinstance(body.source, bytes) and call.tenant.models is None:
            return body.source
        return encode(self._rewrite(body.fields, model, call.tenant))

    def _rewrite(self, fields: dict[str, Raw], model: str, tenant: Tenant) -> dict[str, Raw]:
        fields = fields | {"model": Raw(encode(model))}
        if "cache_salt" in fields and bytes(fields["cache_salt"]) != b"null":
            # A caller may divide its own prefix cache, but not guess its way into another's.
            claim = b"%b\n%b" % (tenant.name.encode(), bytes(fields["cache_salt"]))
            fields["cache_salt"] = Raw(encode(hmac.digest(self._secret, claim, "sha256").hex()))
        if tenant.models is not None:
            fields.pop("lora", None)  # llama.cpp picks adapters by it, past the tenant's list
        return fields
