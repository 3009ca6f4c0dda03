"""Which alerts fire, and which messages each receiver is still owed. It has no clock or I/O."""

import math
import secrets
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from backstay.config.alerts import HEARTBEAT, Alerts
from backstay.records.alert import Alert, Condition, Delivery, Status

MOST_RECENT = 200
MOST_TRIES = 20  # with these waits, about an hour
FIRST_WAIT_S, LONGEST_WAIT_S = 1, 300
REFRESH_S = 60  # Alertmanager forgets an alert that is not sent again


class Message(NamedTuple):
    receiver: str
    alert: Alert
    status: Status
    due_s: float
    repeat_s: float | None


class Book:
    def __init__(self, alerts: Iterable[Alert] = ()) -> None:
        self.alerts = list(alerts)  # the oldest first

    @property
    def firing(self) -> list[Alert]:
        return [alert for alert in self.alerts if alert.resolved_s is None]

    @property
    def recent(self) -> list[Alert]:
        resolved = [alert for alert in self.alerts if alert.resolved_s is not None]
        return sorted(resolved, key=lambda alert: alert.resolved_s or 0)[::-1]

    def update(
        self,
        config: Alerts,
        holding: Iterable[Condition],
        now: float,
        keeps: Callable[[Alert], bool] = lambda alert: False,
    ) -> list[Alert]:
        """Fire what holds, and resolve the rest unless `keeps`. Returns the alerts that changed."""
        fresh, changed = {condition.key: condition for condition in holding}, []
        for alert in self.firing:
            if condition := fresh.pop(alert.key, None):
                alert.summary, alert.clears = condition.summary, condition.clears
            elif not keeps(alert):
                alert.resolved_s = max(now, alert.started_s)
                changed.append(alert)
                for delivery in alert.deliveries.values():
                    if delivery.settled:
                        delivery.failures, delivery.due_s = 0, now
        source = config.source or socket.gethostname()
        for condition in fresh.values():
            said = msgspec.structs.asdict(condition)
            changed.append(Alert(**said, id=secrets.token_hex(8), source=source, started_s=now))
            self.alerts.append(changed[-1])
        for alert in self.firing:
            for name, receiver in config.receivers.items():
                if receiver.takes(alert.recipient):
                    alert.deliveries.setdefault(name, Delivery(due_s=now))
        forgotten = {alert.id for alert in self.recent[MOST_RECENT:]}
        self.alerts = [alert for alert in self.alerts if alert.id not in forgotten]
        return changed

    def owed(self, config: Alerts) -> Iterator[Message]:
        """A receiver hears of one key in order, so that an old resolution ends no new alert."""
        waiting = set()
        for alert in self.alerts:
            for name, delivery in alert.deliveries.items():
                receiver = config.receivers.get(name)
                if not receiver or delivery.settled == "resolved" or (name, alert.key) in waiting:
                    continue
                waiting.add((name, alert.key))
                repeat_s: float | None = REFRESH_S if receiver.kind == "alertmanager" else None
                if alert.recipient == HEARTBEAT:
                    repeat_s = config.heartbeat if receiver.takes(HEARTBEAT) else None
                if alert.resolved_s is not None:
                    status: Status = "resolved" if delivery.settled else "firing"
                    yield Message(name, alert, status, delivery.due_s, repeat_s)
                elif repeat_s or not delivery.settled:
                    yield Message(name, alert, "firing", delivery.due_s, repeat_s)

    def settle(self, message: Message, error: str, now: float) -> bool:
        """Note how a try went. Returns whether the message is now given up."""
        delivery = message.alert.deliveries[message.receiver]
        delivery.error = error
        delivery.failures = delivery.failures + 1 if error else 0
        repeat_s = message.repeat_s if message.alert.resolved_s is None else None
        if 0 < delivery.failures < MOST_TRIES:
            wait_s = FIRST_WAIT_S * 2 ** (delivery.failures - 1)
            delivery.due_s = now + min(wait_s, LONGEST_WAIT_S, repeat_s or math.inf)
            return False
        delivery.settled, delivery.failures = message.status, 0
        delivery.due_s = now + (repeat_s or 0)
        return bool(error) and not repeat_s

    def failing(self, config: Alerts, now: float) -> dict[str, str]:
        """Why each receiver lacks a message of a firing alert, or of one resolved within a day."""
        return {
            name: delivery.error
            for alert in self.alerts
            if now - (alert.resolved_s or now) < 86400
            for name, delivery in alert.deliveries.items()
            if delivery.error and name in config.receivers
        }
