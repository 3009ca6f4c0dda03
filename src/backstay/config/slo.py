"""The config's objectives."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from backstay.config.section import Section
from backstay.config.values import Name, Seconds

_SHARE = re.compile(r"([0-9]{1,3}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(%?)")
_MOST_DAYS = {"day": 1, "week": 7, "month": 31, "quarter": 92}
_RULES = ("over_quota", "cancelled", "client_retries")


def parse_target(value: object) -> float:
    """A float whose shortest form is the decimal that was written, so nothing is lost."""
    match = _SHARE.fullmatch(str(value).strip())
    share = Decimal(match[1]) / (100 if match[2] else 1) if match else 0
    if share == 1:
        raise ValueError("write less than 100%, which would leave no budget, such as 99.9%")
    if not Decimal("0.0001") <= share < 1:
        raise ValueError("write a share between 0 and 1, such as 0.999, or a percentage, as 99.9%")
    if Decimal(repr(float(share))) != share:
        raise ValueError("write at most 15 digits")
    return float(share)


def threshold_ms_below(seconds: float) -> int:
    """Rounded down to whole milliseconds and two digits, which is how the ledger keeps times."""
    ms = int(round(seconds * 1000, 6))
    step: int = 10 ** max(0, len(str(ms)) - 2)
    return ms // step * step


def _countable(seconds: float) -> float:
    ms = threshold_ms_below(seconds)
    if not ms or ms != round(seconds * 1000, 6):
        mend = "write whole milliseconds with at most two significant digits"
        raise ValueError(f"{mend}, such as {max(ms, 1)}ms, so that it is judged exactly")
    return ms / 1000


def _time_zone(name: str) -> str:
    if name != "UTC":
        from zoneinfo import ZoneInfo

        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError("write an IANA time zone, such as Europe/Berlin or UTC") from None
    return name


class Objective(Section):
    name: Name
    """Shown in reports, alerts and metrics."""
    kind: Literal["completion", "first_token", "token_gap", "throughput"] = "completion"
    """What makes an event good."""
    target: Annotated[float, BeforeValidator(parse_target)]
    """The share of events that must be good, such as `0.999` or `99.9%`."""
    threshold: Annotated[Seconds, AfterValidator(_countable)] | None = None
    """For `first_token` and `token_gap`, the longest time that is good, to two digits."""
    window: Seconds = 30 * 86400
    """A rolling window."""
    calendar: Literal["day", "week", "month", "quarter"] | None = None
    """A calendar window, in place of `window`."""
    time_zone: Annotated[Name, AfterValidator(_time_zone)] = "UTC"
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

    @property
    def longest_period_s(self) -> float:
        return _MOST_DAYS[self.calendar] * 86400 if self.calendar else self.window

    def clashes(self) -> Iterator[tuple[str, str]]:
        """Each key that does not suit the objective's kind, with its cause and mend."""
        is_latency = self.kind in ("first_token", "token_gap")
        if is_latency and self.threshold is None:
            yield "kind", "this kind needs a threshold; add one, such as `threshold: 500ms`"
        if not is_latency and self.threshold is not None:
            yield "threshold", f"{self.kind} has no threshold; set kind to first_token or token_gap"
        if self.kind != "completion":
            for key in _RULES:
                if getattr(self, key) != Objective.model_fields[key].default:
                    yield key, f"this applies to completion, and not to {self.kind}; remove it"


# One tenant's own over-quota refusals must not page anyone.
DEFAULT = Objective(name="completion", target=0.999, over_quota="apart")
