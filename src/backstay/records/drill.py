"""What a drill found. `None` means that it was not measured, or never happened."""

from typing import Literal

from msgspec import Struct

Target = Literal["simulated", "staging"]


class DrillResult(Struct):
    time_s: float  # when it ended, in Unix time
    name: str
    target: Target
    passed: bool | None  # None if it does not apply to the layout; such a one is never stored
    answers: int = 0  # that callers were owed
    answers_lost: int = 0
    detect_s: float | None = None
    recover_s: float | None = None
    duration_s: float = 0.0
    summary: str = ""  # what was done, or why it does not apply
    failures: list[str] = []
