"""What stands for a user or a session in all that is stored."""

import hmac


def pseudonym(secret: bytes, tenant: str, name: str) -> str:
    """The same name has another pseudonym in another tenant, or under another secret."""
    claim = f"pseudonym\n{tenant}\n{name}".encode(errors="surrogatepass")
    return hmac.digest(secret, claim, "sha256")[:8].hex()
