"""Shares one model's traffic between its versions, by weight.

Each version draws a lot from a hash of itself and the session, scaled by its weight, and the
highest wins (rendezvous hashing). So every gateway agrees with no state, and raising a weight, or
losing a version, moves no session between the others.
"""

import math
from collections.abc import Collection
from hashlib import blake2b

from backstay.config.schema import Version


class Split:
    def __init__(self, versions: list[Version], rolled_back_to: str | None = None) -> None:
        self.weights = {version.name: version.weight for version in versions}  # oldest first
        self.rolled_back_to = rolled_back_to

    @property
    def earlier(self) -> str | None:
        """The version listed before the newest that has any weight."""
        names = list(self.weights)
        newest = max((i for i, name in enumerate(names) if self.weights[name]), default=0)
        return names[newest - 1] if newest else None

    def share(self, version: str | None) -> float:
        """Of new sessions, while every version can serve."""
        if self.rolled_back_to is not None:
            return float(version == self.rolled_back_to)
        weight = self.weights.get(version or "", 0)
        return weight and weight / sum(self.weights.values())

    def pick(self, key: str, versions: Collection[str]) -> str:
        """Among those that can serve."""
        if self.rolled_back_to is not None and self.rolled_back_to in versions:
            return self.rolled_back_to
        return max(versions, key=lambda version: self._lot(key, version))

    def _lot(self, key: str, version: str) -> tuple[bool, float]:
        digest = blake2b(f"{version}\n{key}".encode(errors="surrogatepass"), digest_size=6)
        uniform = (int.from_bytes(digest.digest()) + 0.5) / 2**48
        weight = self.weights.get(version, 0)
        return weight > 0, (weight or 1) / -math.log(uniform)
