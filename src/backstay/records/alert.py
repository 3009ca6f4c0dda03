"""An alert, and how far it has been delivered. Times are Unix times."""

from typing import Literal

from msgspec import Struct

Status = Literal["firing", "resolved"]


class Condition(Struct, kw_only=True):
    name: str
    severity: Literal["page", "ticket", "none"]
    objective: str = ""
    recipient: str
    summary: str
    action: str  # what to do
    clears: str  # when it does

    @property
    def key(self) -> tuple[str, ...]:
        """At most one alert with a key fires at a time."""
        return self.name, self.severity, self.objective, self.recipient


class Delivery(Struct):
    settled: Status | None = None  # the last message that the receiver took, or that was given up
    failures: int = 0  # of the message now being tried
    due_s: float = 0.0
    error: str = ""  # of the last try. It never holds the URL


class Alert(Condition, kw_only=True):
    id: str
    source: str
    started_s: float
    resolved_s: float | None = None
    deliveries: dict[str, Delivery] = {}  # by receiver


class AlertReport(Struct):
    firing: list[Alert]
    recent: list[Alert]  # resolved, the latest first
    notes: list[str]
