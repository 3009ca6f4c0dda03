"""The token ids that a completion's stream carries, when its caller asked vLLM for them."""

from array import array
from typing import Any


class TokenIds:
    def __init__(self, prompt: object, most_sent: int) -> None:
        self._most_sent = most_sent
        self.is_whole = True
        self.prompt, self.sent = array("I"), array("I")
        self._add(self.prompt, prompt)

    def note(self, choice: dict[str, Any]) -> None:
        self.is_whole &= len(self.sent) < self._most_sent
        if self.is_whole:
            self._add(self.sent, choice.get("token_ids") or [])

    def _add(self, ids: "array[int]", more: Any) -> None:
        try:
            ids.fromlist(more)
        except (TypeError, OverflowError):
            self.is_whole = False
