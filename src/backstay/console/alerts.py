"""Evaluates alerts in the control process, and shows them on the admin port."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator

from fastapi import APIRouter, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from backstay.config.alerts import HEARTBEAT
from backstay.console.control import Control
from backstay.console.replies import ErrorReply, documented, json_reply
from backstay.ledger import events
from backstay.ledger.alerting import burn, conditions, posting, watched
from backstay.ledger.alerting.counters import METRIC, Counters
from backstay.ledger.alerting.courier import Courier
from backstay.ledger.alerting.health import Health
from backstay.ledger.objectives import objectives_of
from backstay.records.alert import Alert, AlertReport, Condition
from backstay.records.event import Event, one_line
from backstay.records.problem import Problem
from backstay.storage import alerts as stored

_log = logging.getLogger("backstay.alerts")


class AlertsFeature:
    def __init__(self, control: Control, clock: Callable[[], float] = time.time) -> None:
        self._control = control
        self._clock = clock
        self._courier = Courier(
            lambda: control.config.alerts, control.state.path / stored.NAME, clock
        )
        self._counters = Counters(clock())
        self._health: Health | None = None
        self._starting = asyncio.Lock()
        self._copied: watched.Watched | None = None  # what the ledger has
        self._warned: set[str] = set()
        self._told: set[tuple[int, str]] = set()  # events, and the opening of the ledger with each
        control.collectors.append(self.collect)
        self.router = APIRouter()

        @self.router.get("/api/alerts", responses={200: documented(AlertReport, "The alerts.")})
        async def alerts() -> Response:
            """Firing and recent alerts, and how far each has been delivered."""
            return json_reply(await self.report())

        @self.router.post(
            "/api/alerts/test",
            responses={
                200: documented(Alert, "The alert, once each receiver has been tried."),
                400: documented(ErrorReply, "No receiver takes it."),
            },
        )
        async def test_alert(recipient: str | None = None) -> Response:
            """Fire an alert that clears by itself, to see that it arrives."""
            return json_reply(await self.test(recipient))

    async def run(self) -> None:
        await self._started()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._courier.run())
            while True:
                try:
                    await self.evaluate()
                except Exception:
                    _log.exception("could not evaluate alerts")
                await asyncio.sleep(self._control.config.alerts.interval)

    async def evaluate(self) -> None:
        health, config = await self._started(), self._control.config.alerts
        gateway = await self._control.ask_gateway()
        holding, fault = await self._burning()
        now = self._clock()
        own = list(health.observe(config, gateway, fault, now))
        if any(receiver.takes(HEARTBEAT) for receiver in config.receivers.values()):
            holding.append(conditions.heartbeat())

        def keeps(alert: Alert) -> bool:
            if alert.name == conditions.TEST:
                return 0 <= now - alert.started_s < conditions.TEST_S
            # A window that is quiet for want of records is no recovery.
            return alert.name == conditions.BURN and bool(own or fault or not gateway)

        await self._courier.update([*own, *holding], keeps)
        self._warn()
        await self._tell()

    async def report(self) -> AlertReport:
        await self._started()
        config, book = self._control.config, self._courier.book
        notes = [*self._troubles(), *watched.of(config).cautions]
        if not config.alerts.receivers:
            notes.append("alerts are sent to nobody; add alerts.receivers to the config")
        return AlertReport(book.firing, book.recent, notes)

    async def test(self, recipient: str | None) -> Alert:
        await self._started()
        config = self._control.config.alerts
        recipient = recipient or config.recipient
        if not recipient.isprintable() or len(recipient) > 256 or recipient == HEARTBEAT:
            raise Problem("write a recipient of up to 256 printable characters, not the heartbeat")
        if not any(receiver.takes(recipient) for receiver in config.receivers.values()):
            raise Problem(
                f"no receiver takes alerts for {recipient}; add one under alerts.receivers"
            )
        courier = self._courier
        courier.book.update(config, [], self._clock(), lambda alert: alert.name != conditions.TEST)
        (alert,) = await courier.update([conditions.trial(recipient)], lambda alert: True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * posting.TIMEOUT_S):
                await courier.tried(alert)
        await self._tell()
        return alert

    async def collect(self) -> list[Metric]:
        control = self._control
        firing = GaugeMetricFamily(
            "backstay_alerts_firing", "Backstay's own alerts that fire.", labels=["severity"]
        )
        for severity in ("page", "ticket"):
            alerts = self._courier.book.firing
            firing.add_metric([severity], sum(alert.severity == severity for alert in alerts))
        counted = CounterMetricFamily(
            METRIC, "Events that count towards an objective.", labels=["objective", "result"]
        )
        # A scrape has little time, and the other metrics must outlive the ledger.
        with contextlib.suppress(Problem, TimeoutError):
            async with asyncio.timeout(3):
                await control.catch_up()
                if control.warnings.get("ledger"):
                    return [firing]
                read = functools.partial(
                    self._counters.read, objectives=objectives_of(control.config), now=self._clock()
                )
                for name, good, bad in await control.read(read):
                    counted.add_metric([name, "good"], good)
                    counted.add_metric([name, "bad"], bad)
        return [firing, counted]

    async def _started(self) -> Health:
        async with self._starting:
            if self._health is None:
                await self._courier.load()
                self._health = Health({a.name for a in self._courier.book.firing}, self._clock())
        return self._health

    async def _burning(self) -> tuple[list[Condition], str]:
        """The burn-rate conditions that hold, and what is wrong with the ledger, if anything."""
        control, holding = self._control, []
        own = watched.of(control.config)
        try:
            await control.catch_up()
            fault = control.warnings.get("ledger", "")
            for objective in own.objectives:
                holding += await control.read(
                    functools.partial(
                        burn.evaluate, config=own.alerts, objective=objective, now=self._clock()
                    )
                )
            if own != self._copied:
                await control.write(functools.partial(watched.store, watched=own))
                self._copied = own
        except Problem as problem:
            fault = str(problem)
        except Exception as bug:  # the other alerts must still go out
            _log.exception("could not evaluate the objectives")
            fault = f"their evaluation failed with {type(bug).__name__}"
        if fault:
            self._copied = None  # the ledger that comes back may be a new one
        return holding, fault

    async def _tell(self) -> None:
        """Put the book on the timeline. What the ledger cannot take now is offered again."""
        control, opening = self._control, self._control.openings
        known = {id: event for alert in self._courier.book.alerts for id, event in _events(alert)}
        fresh = {id: event for id, event in known.items() if (opening, id) not in self._told}
        if fresh and not control.warnings.get("ledger"):
            with contextlib.suppress(Problem):
                await control.write(functools.partial(events.add_named, by_id=fresh))
                self._told = {(opening, id) for id in known}

    def _troubles(self) -> list[str]:
        config, book = self._control.config.alerts, self._courier.book
        troubles = [
            f"receiver {name} has missed an alert: {error}; check its url and token"
            for name, error in book.failing(config, self._clock()).items()
        ]
        recipients = {config.recipient, *(o.recipient for o in self._control.config.slos)}
        troubles += (
            f"no receiver takes alerts for {recipient}; add that name to a receiver's recipients"
            for recipient in sorted(filter(None, recipients))
            if config.receivers and not any(r.takes(recipient) for r in config.receivers.values())
        )
        return [*troubles, self._courier.disk_fault] if self._courier.disk_fault else troubles

    def _warn(self) -> None:
        """The texts hold no changing figure, since each new one is logged."""
        warnings = {f"alerts {trouble}": trouble for trouble in self._troubles()}
        for alert in self._courier.book.firing:
            if alert.severity == "page":
                what = f"{alert.name} {alert.objective}".strip()
                text = f"a page is firing for {alert.recipient}: {what}; run `backstay alerts`"
                warnings[f"alert {alert.id}"] = text
        for source in self._warned | warnings.keys():
            self._control.warn(source, warnings.get(source, ""))
        self._warned = set(warnings)


def _events(alert: Alert) -> Iterator[tuple[str, Event]]:
    if alert.recipient == HEARTBEAT:
        return
    what = f"{'alert' if alert.severity == 'none' else alert.severity} {alert.name}"
    what += f" of {alert.objective}" if alert.objective else ""
    fired, ended = one_line(f"{what} fired: {alert.summary}"), one_line(f"{what} is resolved")
    yield alert.id, Event(alert.started_s, "alert", alert.name, fired, "warning")
    if alert.resolved_s is not None:
        yield f"{alert.id} resolved", Event(alert.resolved_s, "alert", alert.name, ended)
