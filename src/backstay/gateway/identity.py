"""Who is calling: the tenant that a key proves, and the user and session that it claims."""

import re
from hashlib import sha256
from hmac import compare_digest

from backstay.config.schema import Config
from backstay.config.schema import Tenant as TenantConfig
from backstay.gateway.call import NO_CLAIMS, Call, Claims
from backstay.gateway.outbound import passed_on
from backstay.policy.tenant import Tenant
from backstay.records.drill import MARK_HEADER
from backstay.records.pseudonym import shortened
from backstay.wire.refusal import Refusal

_TRACEPARENT = re.compile(rb"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class Identity:
    def __init__(self, config: Config, now: float) -> None:
        self.tenants: dict[str, Tenant] = {}
        self.drill_mark: bytes | None = None
        self.reconfigure(config, now)

    def reconfigure(self, config: Config, now: float) -> None:
        owns = config.tenants or {"default": TenantConfig.model_construct(keys=[])}
        for name, own in owns.items():
            if tenant := self.tenants.get(name):
                tenant.reconfigure(own, config.limits, now)
            else:
                self.tenants[name] = Tenant(name, own, config.limits, now)
        self._removed = self.tenants.keys() - owns.keys()
        # Looked up by digest, so that the time a look-up takes says nothing about a key.
        self._by_digest = {
            _digest(key): self.tenants[name] for name, own in owns.items() for key in own.keys
        }
        self._everyone = None if config.tenants else self.tenants["default"]
        self._user_header = config.headers.user.encode()
        self._session_header = config.headers.session.encode()

    def forget_removed(self) -> None:
        """A tenant that has left the config is kept while it has requests, as it may come back."""
        for name in list(self._removed):
            if not (self.tenants[name].in_flight or self.tenants[name].body_bytes):
                self._removed.remove(name)
                del self.tenants[name]

    def tenant(self, call: Call) -> Tenant:
        """Raises Refusal."""
        if self._everyone is not None:
            return self._everyone
        scheme, _, bearer = call.headers.get(b"authorization", b"").partition(b" ")
        keys = (
            bearer.strip() if scheme.lower() == b"bearer" else b"",
            call.headers.get(b"x-api-key"),
        )
        for key in keys:
            if key and (tenant := self._by_digest.get(sha256(key).digest())):
                return tenant
        cause = "The API key is not valid." if any(keys) else "No API key was given."
        mend = "Send yours as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise Refusal("invalid_api_key", f"{cause} {mend}")

    def claims(self, call: Call) -> Claims:
        headers = call.headers
        user, session = headers.get(self._user_header), headers.get(self._session_header)
        retries, trace = headers.get(b"x-stainless-retry-count"), headers.get(b"traceparent")
        claims = Claims(
            shortened(user.decode(errors="replace")) if user else "",
            shortened(session.decode(errors="replace")) if session else "",
            passed_on(call),
            int(retries) if retries and retries.isdigit() and len(retries) < 4 else 0,
            trace.decode() if trace and _TRACEPARENT.fullmatch(trace) else "",
            self.drill_mark is not None
            and compare_digest(headers.get(MARK_HEADER, b""), self.drill_mark),
        )
        return NO_CLAIMS if claims == NO_CLAIMS else claims


def _digest(key: str) -> bytes:
    if key.startswith("sha256:"):
        return bytes.fromhex(key.removeprefix("sha256:"))
    return sha256(key.encode()).digest()
