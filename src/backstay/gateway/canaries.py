"""Sends each replica its canaries, and carries out what the jury decides."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from time import monotonic
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from backstay.engines import canary
from backstay.engines.detect import DIALECTS
from backstay.engines.dialect import NotReady
from backstay.gateway import events
from backstay.gateway.bugs import log_bug
from backstay.gateway.fleet import Link
from backstay.gateway.lookout import EVERY_S, Lookout
from backstay.gateway.traffic import Traffic
from backstay.gateway.upstream import explain
from backstay.policy.canary import SOURCE, Jury
from backstay.policy.canary_watch import Watch
from backstay.policy.replica import Replica
from backstay.records.canary import CanaryStatus, Identity, Sample, Step, Window
from backstay.records.taint import Taint

TIMEOUT_S = 30.0  # on a full replica it waits for a slot
_TICK_S = 0.25
_REFUSALS = (400, 404, 405, 422, 501)


@dataclass
class _Spent:
    """What one replica's canaries have taken, for the cost report."""

    sent: int = 0
    alone_s: float = 0.0
    shared_s: float = 0.0


class Canaries:
    def __init__(self, traffic: Traffic) -> None:
        self.record: Callable[[Taint], None] = lambda taint: None  # told of each change to one
        self._traffic = traffic
        self._lookout = Lookout(self._note_odd_answer)
        self._looked_s = monotonic()
        self._taints: dict[Watch, tuple[Window, Taint]] = {}  # as last recorded
        self._links: dict[Replica, Link] = {}
        self._jury = Jury((), traffic.config.canary.interval, monotonic())
        self._sending: dict[Link, asyncio.Task[None]] = {}
        self._outages: dict[Link, int] = {}  # as of its last canary
        self._said: dict[Watch, tuple[object, ...]] = {}
        self._spent: WeakKeyDictionary[Watch, _Spent] = WeakKeyDictionary()
        self._ticking: list[asyncio.Task[None]] = []
        self._follow_config(monotonic())

    def start(self) -> None:
        self._ticking = [asyncio.create_task(self._tick())]

    async def stop(self) -> None:
        tasks = [*self._ticking, *self._sending.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for watch in list(self._taints):
            self._stop_recording(watch)

    def ask_now(self, link: Link) -> None:
        """However often it is called, a replica gets about one a second."""
        if watch := self._jury.watches.get(link.replica):
            watch.ask_now()

    def _note_odd_answer(self, link: Link) -> None:
        if watch := self._jury.watches.get(link.replica):
            watch.note_odd_answer(monotonic())

    def status(self, link: Link) -> CanaryStatus | None:
        watch = self._jury.watches.get(link.replica)
        if watch is None:
            return None
        spent = self._spent.get(watch, _Spent())
        return CanaryStatus(
            state=watch.state,
            reason=watch.reason,
            identity=watch.identity,
            answered=watch.answered,
            unanswered=watch.unanswered,
            quarantines=watch.quarantines,
            difference=watch.difference,
            last_good_s=None if watch.good_s is None else _unix(watch.good_s),
            served_wrong=watch.window and _in_unix_time(watch.window),
            odd_answers=watch.odd_answers,
            prompted=watch.prompted,
            idle_checks=watch.idle_check.count,
            sent=spent.sent,
            alone_s=spent.alone_s,
            shared_s=spent.shared_s,
        )

    def warnings(self) -> list[str]:
        watches = self._jury.watches.values()
        return [warning for watch in watches if (warning := _warning(watch))]

    async def _tick(self) -> None:
        while True:
            interval_s = self._traffic.config.canary.interval
            await asyncio.sleep(max(0.005, min(_TICK_S, interval_s / 10)))
            try:
                self._follow_config(monotonic())
                self._act()
                if monotonic() - self._looked_s >= EVERY_S:
                    self._looked_s = monotonic()
                    self._lookout.look(self._links.values())
                self._send_due(monotonic())
            except Exception as error:  # the checks must outlive a bug
                log_bug(error)

    def _follow_config(self, now: float) -> None:
        """A reload may add or remove replicas, change the interval or switch canaries off."""
        config = self._traffic.config.canary
        self._links = self._traffic.fleet.links if config.enabled else {}
        if dropped := self._jury.follow(self._links, config.interval, now):
            for watch in dropped:
                self._stop_recording(watch)
            self._said = {watch: said for watch, said in self._said.items() if watch not in dropped}
            self._outages = {k: v for k, v in self._outages.items() if k.replica in self._links}
            self._traffic.dispatch()

    def _send_due(self, now: float) -> None:
        for replica, watch in self._jury.watches.items():
            link = self._links[replica]
            if replica.state != "ready":
                watch.skip("it is not ready")
            elif link not in self._sending and (
                watch.is_due(now) or link.outages != self._outages.get(link)
            ):
                watch.note_sent(now)
                self._outages[link] = link.outages
                self._sending[link] = asyncio.create_task(self._send(link, watch))

    async def _send(self, link: Link, watch: Watch) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await self._ask(link, watch)
        except canary.Unfit as cause:
            watch.skip(str(cause))
        except NotReady as cause:
            watch.miss(str(cause), monotonic())
        except OSError as error:
            watch.miss(f"the canary failed: {explain(error)}", monotonic())
        except Exception as error:
            log_bug(error)
            watch.miss("its reply could not be read", monotonic())
        finally:
            del self._sending[link]

    async def _ask(self, link: Link, watch: Watch) -> None:
        replica, engine, fetch = link.replica, link.engine, link.pool.fetch
        if engine is None:
            return
        subject = await canary.identify(engine, fetch, replica.models)
        # Other gateways may load it too, and the last poll may have counted the last canary.
        is_idle = not replica.slots and not (await DIALECTS[engine].poll(fetch)).running
        sent_s, is_idle = monotonic(), is_idle and not replica.slots
        try:
            reply = await fetch(*canary.request(subject.identity))
            steps = canary.read(reply.body) if reply.status == 200 else ()
            if not steps and reply.status in (200, 400, 500):
                steps = await _ask_for_text(link, watch, subject.identity)
        finally:
            self._note_spent(link, watch, sent_s)
        now = monotonic()
        if not steps and reply.status != 200:
            reason = f"it answered the canary with {reply.status}"
            watch.miss(reason, now, is_refusal=reply.status in _REFUSALS and not watch.answered)
        elif not steps:
            watch.miss("its answer to the canary is unfinished or has no logprobs", now)
        else:
            is_idle = is_idle and not replica.slots and link.heard_s < sent_s
            identity = replace(subject.identity, version=replica.version or "")
            sample = Sample(identity, subject.run or str(link.outages), steps, is_idle, sent_s)
            self._jury.judge(watch, sample, now)
            self._act()
            self._tell(watch)

    def _note_spent(self, link: Link, watch: Watch, sent_s: float) -> None:
        spent = self._spent.setdefault(watch, _Spent())
        spent.sent += 1
        if link.replica.slots or link.heard_s >= sent_s:
            spent.shared_s += monotonic() - sent_s
        else:
            spent.alone_s += monotonic() - sent_s

    def _act(self) -> None:
        changed = self._jury.decide(monotonic(), is_crowded=self._traffic.scheduler.waiting > 0)
        for replica, watch in self._jury.watches.items():
            if watch.window is not None:
                self._record(watch, watch.window)
            if SOURCE in replica.exclusions and (watch.is_gross or watch.state == "wrong"):
                self._traffic.move_off(self._links[replica], "its answers are wrong")
        for watch in changed:
            self._tell(watch)
        if changed:
            self._traffic.dispatch()

    def _record(self, watch: Watch, window: Window) -> None:
        before, recorded = self._taints.get(watch, (None, None))
        if window != before and watch.charge is not None:
            unix, (identity, reason) = _in_unix_time(window), watch.charge
            taint = Taint(watch.replica.name, identity, unix.from_s, unix.until_s, reason)
            if before and recorded and before.from_s == window.from_s:
                taint = replace(taint, from_s=recorded.from_s)  # the clock may have been set
            self._taints[watch] = window, taint
            self.record(taint)

    def _stop_recording(self, watch: Watch) -> None:
        _, taint = self._taints.pop(watch, (None, None))
        if taint is not None and taint.until_s is None:
            self.record(replace(taint, until_s=_unix(monotonic()), was_cut_short=True))

    def _tell(self, watch: Watch) -> None:
        is_out, is_wrong = SOURCE in watch.replica.exclusions, watch.state == "wrong"
        news = (is_wrong, is_out and (is_wrong or watch.is_gross), watch.alert)
        if news != self._said.get(watch, (False, False, "")):
            self._said[watch] = news
            name, warning = watch.replica.name, _warning(watch)
            line = warning or f"replica {name!r} serves, and its canary is {watch.state}"
            events.tell(events.event("quarantine", name, line, "warning" if warning else "info"))


async def _ask_for_text(link: Link, watch: Watch, identity: Identity) -> tuple[Step, ...]:
    """vLLM cannot write a NaN logprob as JSON and answers an error, while callers get `!!!!`."""
    if watch.baseline is None or len({step.token for step in watch.baseline.steps}) <= 2:
        return ()
    reply = await link.pool.fetch(*canary.request(identity, logprobs=False))
    return canary.read_repetition(reply.body) if reply.status == 200 else ()


def _warning(watch: Watch) -> str:
    who, is_out = f"replica {watch.replica.name!r}", SOURCE in watch.replica.exclusions
    if watch.state == "wrong" and watch.window is not None:
        window = _in_unix_time(watch.window)
        fate = "is quarantined" if is_out else "is wrong, but too few others could serve"
        until = "now" if window.until_s is None else _iso(window.until_s)
        return (
            f"{who} {fate}: {watch.reason}. Its answers from {_iso(window.from_s)} to {until} "
            "may be wrong, and `backstay tainted` lists them. "
            "Restart it, and check its hardware and its model's files"
        )
    if is_out:
        return f"{who} gets no requests until a canary clears it: {watch.reason}"
    return f"{who}: {watch.alert}" if watch.alert else ""


def _unix(at_s: float) -> float:
    return round(at_s + time.time() - monotonic(), 3)


def _in_unix_time(window: Window) -> Window:
    return Window(_unix(window.from_s), None if window.until_s is None else _unix(window.until_s))


def _iso(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat(timespec="milliseconds")
