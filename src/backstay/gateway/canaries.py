"""Sends each replica its canaries, and carries out what the jury decides."""

import asyncio
import logging
import time
from datetime import UTC, datetime
from time import monotonic

from msgspec.structs import replace

from backstay.engines import canary
from backstay.engines.detect import DIALECTS
from backstay.engines.dialect import NotReady
from backstay.gateway.bugs import log_bug
from backstay.gateway.fleet import Link
from backstay.gateway.traffic import Traffic
from backstay.gateway.upstream import explain
from backstay.policy.canary import SOURCE, Jury
from backstay.policy.canary_watch import Watch
from backstay.policy.replica import Replica
from backstay.records.canary import CanaryStatus, Sample, Window

TIMEOUT_S = 30.0  # on a full replica it waits for a slot
_TICK_S = 0.25
_REFUSALS = (400, 404, 405, 422, 501)

log = logging.getLogger("backstay.gateway")


class Canaries:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._links: dict[Replica, Link] = {}
        self._jury = Jury((), traffic.config.canary.interval, monotonic())
        self._sending: dict[Link, asyncio.Task[None]] = {}
        self._outages: dict[Link, int] = {}  # as of its last canary
        self._said: dict[Watch, tuple[object, ...]] = {}
        self._ticking: list[asyncio.Task[None]] = []
        self._follow_config(monotonic())

    def start(self) -> None:
        self._ticking = [asyncio.create_task(self._tick())]

    async def stop(self) -> None:
        tasks = [*self._ticking, *self._sending.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def ask_now(self, link: Link) -> None:
        """However often it is called, a replica gets about one a second."""
        if watch := self._jury.watches.get(link.replica):
            watch.ask_now()

    def status(self, link: Link) -> CanaryStatus | None:
        watch = self._jury.watches.get(link.replica)
        if watch is None:
            return None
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
                self._send_due(monotonic())
            except Exception as error:  # the checks must outlive a bug
                log_bug(error)

    def _follow_config(self, now: float) -> None:
        """A reload may add or remove replicas, change the interval or switch canaries off."""
        config = self._traffic.config.canary
        self._links = self._traffic.fleet.links if config.enabled else {}
        if dropped := self._jury.follow(self._links, config.interval, now):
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
        reply = await fetch(*canary.request(subject.identity))
        now = monotonic()
        if reply.status != 200:
            reason = f"it answered the canary with {reply.status}"
            watch.miss(reason, now, is_refusal=reply.status in _REFUSALS and not watch.answered)
        elif not (steps := canary.read(reply.body)):
            watch.miss("its answer to the canary is unfinished or has no logprobs", now)
        else:
            is_idle = is_idle and not replica.slots and link.heard_s < sent_s
            identity = replace(subject.identity, version=replica.version or "")
            sample = Sample(identity, subject.run or str(link.outages), steps, is_idle, sent_s)
            self._jury.judge(watch, sample, now)
            self._act()
            self._tell(watch)

    def _act(self) -> None:
        changed = self._jury.decide(monotonic())
        for replica, watch in self._jury.watches.items():
            if SOURCE in replica.exclusions and (watch.is_gross or watch.state == "wrong"):
                self._traffic.move_off(self._links[replica], "its answers are wrong")
        for watch in changed:
            self._tell(watch)
        if changed:
            self._traffic.dispatch()

    def _tell(self, watch: Watch) -> None:
        is_out, is_wrong = SOURCE in watch.replica.exclusions, watch.state == "wrong"
        news = (is_wrong, is_out and (is_wrong or watch.is_gross), watch.alert)
        if news != self._said.get(watch, (False, False, "")):
            self._said[watch] = news
            if warning := _warning(watch):
                log.warning("%s", warning)
            else:
                log.info("replica %r serves, and its canary is %s", watch.replica.name, watch.state)


def _warning(watch: Watch) -> str:
    who, is_out = f"replica {watch.replica.name!r}", SOURCE in watch.replica.exclusions
    if watch.state == "wrong" and watch.window is not None:
        window = _in_unix_time(watch.window)
        fate = "is quarantined" if is_out else "is wrong, but too few others could serve"
        until = "now" if window.until_s is None else _iso(window.until_s)
        return (
            f"{who} {fate}: {watch.reason}. Its answers from {_iso(window.from_s)} to {until} "
            "may be wrong. Restart it, and check its hardware and its model's files"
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
