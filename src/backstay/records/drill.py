"""What a drill found, and what it injects. `None` is what was not measured or never happened."""

from hashlib import sha256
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


InjectedFault = Literal["none", "kill", "hang"]
MARK_HEADER = b"x-backstay-drill"
LONGEST_INJECTION_S = 900


class Injection(Struct, frozen=True):
    """A drill's order to a staging gateway. It replaces the same drill's last one."""

    mark: str  # a secret, which the drill's own requests carry
    lasts_s: float  # 0 ends the drill
    fault: InjectedFault = "none"
    replicas: list[str] = []

    @property
    def id(self) -> str:
        """Names the drill to those who must not learn its mark."""
        return sha256(self.mark.encode()).hexdigest()[:12]


class RunningDrill(Struct):
    id: str
    fault: InjectedFault
    replicas: list[str]
    until_s: float  # Unix time
    stopped: str = ""  # why its fault was lifted early
    requests: int = 0  # that ended with its mark, since its last order
