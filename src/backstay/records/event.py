"""Something that happened, for the timeline. It holds no prompt, answer or key."""

from typing import Literal

from msgspec import Struct

Kind = Literal[
    "replica",
    "outage",
    "ejection",
    "failover",
    "quarantine",
    "drain",
    "reload",
    "alert",
    "drill",
    "gateway",
]
Level = Literal["info", "warning"]
MOST_CHARACTERS = 500


class Event(Struct, frozen=True, gc=False):
    time_s: float  # Unix time
    kind: Kind
    subject: str  # the name of a replica, domain, model, tenant, alert or drill, or empty
    text: str  # one line, which can be read without the other fields
    level: Level = "info"
    request_id: str | None = None


def one_line(text: str) -> str:
    """Short and printable, whatever an engine or an operator wrote."""
    line = "".join(c if c.isprintable() else " " for c in text[: MOST_CHARACTERS + 1])
    return line if len(line) <= MOST_CHARACTERS else line[: MOST_CHARACTERS - 1] + "…"
