"""An objective's burn-rate rules: their windows, and the burns that its period gives them."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Literal, NamedTuple

from backstay.config.slo import Objective

Urgency = Literal["page", "ticket"]
URGENCIES: tuple[Urgency, ...] = ("page", "ticket")

_M, _H, _D = 60, 3600, 86400
# Fixed lengths, so that a threshold does not move from month to month, here or in Prometheus.
_CALENDAR_S = {"day": _D, "week": 7 * _D, "month": 30 * _D, "quarter": 90 * _D}
# Urgency, long window, short window, and the percentage of the budget that the long one spends.
_TABLE: tuple[tuple[Urgency, int, int, int], ...] = (
    ("page", _H, 5 * _M, 2),
    ("page", 6 * _H, 30 * _M, 5),
    ("ticket", _D, 2 * _H, 10),
    ("ticket", 3 * _D, 6 * _H, 10),
)


class BurnRule(NamedTuple):
    severity: Urgency
    long_s: int
    short_s: int
    burn: Fraction
    bad_share: Fraction  # of events, at that burn

    def is_exceeded(self, good: int, bad: int) -> bool:
        return bad > self.bad_share * (good + bad)

    def __str__(self) -> str:
        return f"{float(self.burn):.4g} over both {span(self.long_s)} and {span(self.short_s)}"


def burn_rules(objective: Objective) -> list[BurnRule]:
    """No long window outlasts the period. One under an hour shrinks the first rule to fit."""
    period_s = Fraction(
        _CALENDAR_S[objective.calendar] if objective.calendar else str(objective.window)
    )
    table = [row for row in _TABLE if row[1] <= period_s]
    if not table:
        minutes = math.ceil(period_s / _M)
        table = [("page", minutes * _M, math.ceil(minutes / 12) * _M, 2)]
    allowed, rules = 1 - Fraction(str(objective.target)), []
    for severity, long_s, short_s, percent in table:
        burn = Fraction(percent, 100) * period_s / long_s
        rules.append(BurnRule(severity, long_s, short_s, burn, burn * allowed))
    return rules


def cautions(objective: Objective) -> Iterator[str]:
    """What its rules do that an operator would not expect."""
    rules = burn_rules(objective)
    for rule in rules:
        if rule.bad_share >= 1:
            yield (
                f"objective {objective.name}: the {span(rule.long_s)} {rule.severity} can never "
                f"fire, as a burn above {float(rule.burn):.4g} needs a target above "
                f"{float(1 - 1 / rule.burn):.2%}; raise the target"
            )
    if any(rule.burn < 1 and rule.severity == "page" for rule in rules):
        yield (
            f"objective {objective.name}: its window is so short that it can page at a burn "
            "below 1, while the target is met; lengthen the window"
        )


def span(seconds: int) -> str:
    """Whole minutes, as the config and PromQL both write them."""
    unit, size = next((u, s) for u, s in (("d", _D), ("h", _H), ("m", _M)) if seconds % s == 0)
    return f"{seconds // size}{unit}"
