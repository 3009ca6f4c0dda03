"""Decides when trouble in Backstay's own parts is an alert."""

import math
from collections.abc import Collection, Iterator

from backstay.config.alerts import Alerts
from backstay.ledger.alerting import conditions
from backstay.records.alert import Condition
from backstay.records.status import GatewayStatus


class Health:
    def __init__(self, firing: Collection[str], now: float) -> None:
        """`firing` names the alerts of the last process, which a restart must not clear."""
        self._failing_since_s = dict.fromkeys(firing, -math.inf)
        self._last_loss_s = now if conditions.RECORDS_LOST in firing else -math.inf
        self._lost: tuple[float, int] | None = None  # a gateway's start, and its count

    def observe(
        self, config: Alerts, gateway: GatewayStatus | None, ledger_fault: str, now: float
    ) -> Iterator[Condition]:
        if self._failing_s(conditions.GATEWAY_DOWN, gateway is None, now) >= config.grace:
            yield conditions.gateway_down(config)
        if self._failing_s(conditions.LEDGER_UNUSABLE, bool(ledger_fault), now) >= config.grace:
            yield conditions.ledger_unusable(config, ledger_fault)
        if gateway:
            self._count_losses(gateway, now)
        if now - self._last_loss_s < conditions.LOSS_S:
            yield conditions.records_lost(config)

    def _failing_s(self, name: str, is_failing: bool, now: float) -> float:
        if not is_failing:
            self._failing_since_s.pop(name, None)
            return -math.inf
        return now - self._failing_since_s.setdefault(name, now)

    def _count_losses(self, gateway: GatewayStatus, now: float) -> None:
        if self._lost and self._lost[0] == gateway.started_s:
            known = self._lost[1]
        else:  # an old gateway's losses may be long past, and told of
            known = 0 if now - gateway.started_s < conditions.LOSS_S else gateway.records_lost
        if gateway.records_lost > known:
            self._last_loss_s = now
        self._lost = gateway.started_s, gateway.records_lost
