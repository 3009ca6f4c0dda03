"""A number that is either enforced or only observed."""

import math
from collections.abc import Container


class Limit:
    __slots__ = ("enforced", "name", "value")

    def __init__(
        self, name: str, value: float | None, observe: Container[str] | bool, scope: str = ""
    ) -> None:
        observed = observe if isinstance(observe, bool) else name in observe
        self.name = scope + name
        self.value = math.inf if value is None else value
        self.enforced = math.inf if observed else self.value

    def refuses(self, amount: float, observed: list[str]) -> bool:
        """Whether to act on `amount`. A limit that would have, and only observes, is noted."""
        if amount <= self.value:
            return False
        if amount > self.enforced:
            return True
        if self.name not in observed:
            observed.append(self.name)
        return False
