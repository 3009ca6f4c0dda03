"""What stands for a user or a session in all that is stored."""

import hmac
from hashlib import sha256

_LONGEST_NAME = 64


def shortened(name: str) -> str:
    """A name short enough to keep many of."""
    if len(name) <= _LONGEST_NAME:
        return name
    return sha256(name.encode(errors="surrogatepass")).hexdigest()


def pseudonym(secret: bytes, tenant: str, name: str) -> str:
    """The same name has another pseudonym in another tenant, or under another secret."""
    claim = f"pseudonym\n{tenant}\n{shortened(name)}".encode(errors="surrogatepass")
    return hmac.digest(secret, claim, "sha256")[:8].hex()
