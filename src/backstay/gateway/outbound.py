"""What goes upstream: the caller's fields as they came, less what is the gateway's to set."""

import hmac

from msgspec import Raw
from msgspec.json import encode

from backstay.gateway.call import Call
from backstay.gateway.fleet import Link
from backstay.policy.tenant import Tenant
from backstay.wire.apis import Api
from backstay.wire.body import Body
from backstay.wire.continuation import option
from backstay.wire.lenient import dumps

# No other header is passed on: some steer an engine, and the caller's key must stay here.
_PASSED_ON = frozenset(
    (b"anthropic-version", b"anthropic-beta", b"openai-beta", b"traceparent", b"tracestate")
)


def passed_on(call: Call) -> bytes:
    return b"".join(b"%b: %b\r\n" % line for line in call.headers.items() if line[0] in _PASSED_ON)


def must_add_usage(api: Api, body: Body, link: Link) -> bool:
    """For a stream: whether the engine will give its usage only if the gateway asks for it."""
    if api.shape != "openai" or link.engine == "llamacpp" or link.refuses_usage:
        return False
    options = option(body, "stream_options")  # which takes the body apart, as `build` then needs
    return options is None or (isinstance(options, dict) and not options.get("include_usage"))


class Outbound:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def build(self, call: Call, body: Body, model: str, adds_usage: bool) -> bytes:
        assert call.tenant is not None
        # Written out again, a body has one `model`, whichever of two an engine would have read.
        if body.model == model and isinstance(body.source, bytes) and call.tenant.models is None:
            return body.source
        fields = self._rewrite(body.fields, model, call.tenant)
        if adds_usage:
            options = {"include_usage": True, "continuous_usage_stats": False}
            own = option(body, "stream_options") or {}
            options = own | {k: v for k, v in options.items() if v or k in own}
            fields["stream_options"] = Raw(dumps(options))
        return encode(fields)

    def _rewrite(self, fields: dict[str, Raw], model: str, tenant: Tenant) -> dict[str, Raw]:
        fields = fields | {"model": Raw(encode(model))}
        if "cache_salt" in fields and bytes(fields["cache_salt"]) != b"null":
            # A caller may divide its own prefix cache, but not guess its way into another's.
            claim = b"%b\n%b" % (tenant.name.encode(), bytes(fields["cache_salt"]))
            fields["cache_salt"] = Raw(encode(hmac.digest(self._secret, claim, "sha256").hex()))
        if tenant.models is not None:
            fields.pop("lora", None)  # llama.cpp picks adapters by it, past the tenant's list
        return fields
