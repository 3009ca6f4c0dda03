"""The config's `alerts` section."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from backstay.config.section import Section
from backstay.config.values import Count, Name, Seconds, Secret

HEARTBEAT = "heartbeat"  # the heartbeat's recipient


def _receiver_url(value: str) -> str:
    """Unlike an engine's, it may hold a query and credentials."""
    try:
        parts = urlsplit(value)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or not re.fullmatch(r"[!-~]{1,4096}", value):
        raise ValueError("write an http or https URL in ASCII, such as http://127.0.0.1:9093")
    return value


class Receiver(Section):
    url: Annotated[str, AfterValidator(_receiver_url)] = Field(repr=False)
    """Where alerts are posted. It may hold a secret, and is never logged or shown."""
    kind: Literal["webhook", "alertmanager"] = "webhook"
    """What listens there."""
    token: Secret | None = Field(default=None, repr=False)
    """Sent as `Authorization: Bearer TOKEN`."""
    recipients: list[Name] = []
    """Send only these recipients' alerts. A webhook gets the heartbeat only if `heartbeat` is
    listed."""

    def takes(self, recipient: str) -> bool:
        if self.recipients:
            return recipient in self.recipients
        return recipient != HEARTBEAT or self.kind == "alertmanager"


class Alerts(Section):
    receivers: dict[Name, Receiver] = {}
    recipient: Name = "on-call"
    """Who is alerted, unless an objective names its own."""
    min_events: Count = Field(default=10, le=10**12)
    """A burn-rate alert needs at least this many events in its long window."""
    interval: Seconds = Field(default=10, ge=0.1, le=3600)
    """How often alerts are evaluated."""
    grace: Seconds = 20
    """How long the gateway may be down, or the ledger unusable, before that is an alert."""
    heartbeat: Seconds = Field(default=60, ge=0.1, le=86400)
    """How often the heartbeat is sent."""
    source: Name | None = None
    """Names this Backstay in its alerts. By default, the host's name."""
