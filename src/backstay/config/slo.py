"""The config's objectives."""

from typing import Literal

from pydantic import Field

from backstay.config.section import Section
from backstay.config.values import Name, Seconds


class Objective(Section):
    name: Name
    """Shown in reports, alerts and metrics."""
    kind: Literal["completion", "first_token", "token_gap", "throughput"] = "completion"
    """What makes an event good."""
    target: float = Field(gt=0, lt=1)
    """The share of events that must be good, such as `0.999`."""
    threshold: Seconds | None = None
    """For `first_token` and `token_gap`, the longest time that is good."""
    window: Seconds = 30 * 86400
    """A rolling window."""
    calendar: Literal["day", "week", "month", "quarter"] | None = None
    """A calendar window, in place of `window`."""
    time_zone: Name = "UTC"
    """Where calendar windows begin, such as `Europe/Berlin`."""
    model: Name | None = None
    """Count only this model."""
    version: Name | None = None
    """Count only this version."""
    tenant: Name | None = None
    """Count only this tenant."""
    over_quota: Literal["bad", "apart"] = "bad"
    """How a 429 for a tenant's own limits counts."""
    cancelled: Literal["bad", "apart"] = "apart"
    """How a request counts whose caller left early."""
    client_retries: Literal["counted", "apart"] = "counted"
    """How a request counts that its client marks as a retry."""
    recipient: Name | None = None
    """Who is alerted, in place of the default recipient."""


# One tenant's own over-quota refusals must not page anyone.
DEFAULT = Objective(name="completion", target=0.999, over_quota="apart")
