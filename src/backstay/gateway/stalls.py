"""Takes requests off a replica that has stalled or died, and lets it back when it answers."""

import asyncio
import contextlib
import math
from time import monotonic
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from backstay.gateway.attempt import Attempt
from backstay.gateway.fleet import Link
from backstay.gateway.probe import probe
from backstay.policy.stalls import Silence, is_warm
from backstay.records.verdict import Verdict

if TYPE_CHECKING:
    from backstay.gateway.traffic import Traffic

_SOURCE = "stall"


class _Watch:
    def __init__(self) -> None:
        self.moved_s = -math.inf  # when its engine last showed that it runs
        self.steps: int | None = None
        self.probe: asyncio.Task[None] | None = None
        self.model = ""  # that the probe asks for


class Stalls:
    def __init__(self, traffic: "Traffic") -> None:
        self._traffic = traffic
        self._swept_s = monotonic()
        self._watches: WeakKeyDictionary[Link, _Watch] = WeakKeyDictionary()

    def sweep(self, now: float) -> None:
        late_s, self._swept_s = now - self._swept_s, now
        if late_s > self._traffic.horizon_s:
            return  # the gateway itself was held up, and tokens may be waiting to be read
        for link in list(self._traffic.fleet.links.values()):
            if link.attempts or _SOURCE in link.replica.exclusions:
                self._look_at(link, self._watches.setdefault(link, _Watch()), now)

    def note_down(self, link: Link) -> None:
        """Streams that still flow stay: an engine that is stopping closes its port first."""
        link.answered_s.clear()
        link.replica.exclusions.pop(_SOURCE, None)
        unbegun = [attempt for attempt in link.attempts if not attempt.tokens]
        self._move(link, unbegun, Verdict.MOVED, f"it is down ({link.reason})")

    def stop(self) -> None:
        for watch in self._watches.values():
            if watch.probe is not None:
                watch.probe.cancel()

    def _look_at(self, link: Link, watch: _Watch, now: float) -> None:
        timeout_s = self._traffic.config.failover.stall_timeout
        if link.load.steps not in (None, watch.steps):
            watch.steps, watch.moved_s = link.load.steps, link.polled_s
        if _SOURCE in link.replica.exclusions:
            self._keep_probing(link, watch, timeout_s)
            self._move(link, list(link.attempts), Verdict.STALLED, link.replica.exclusions[_SOURCE])
            return
        # A caller who reads slowly silences its own stream.
        waiting = [a for a in link.attempts if not a.is_paused and a.api.output_fields]
        if not waiting:
            return
        since_s = max(link.heard_s, watch.moved_s, min(attempt.began_s for attempt in waiting))
        if now - since_s < timeout_s / 2:
            return
        silence = self._describe(link, list(link.attempts), since_s, timeout_s, now)
        if not (silence.was_streaming or silence.is_warm):
            return
        was_probing, watch.model = watch.probe is not None, waiting[0].model
        self._keep_probing(link, watch, timeout_s)
        has_stalled = was_probing and link.stall_rule.has_stalled(silence, timeout_s, now)
        if has_stalled and any(attempt.could_move for attempt in waiting):
            reason = f"it made no token for {now - since_s:.1f} s"
            line = f"replica {link.replica.name!r} has stalled: {reason}"
            self._traffic.fleet.tell(link.replica, "warning", line)
            link.replica.exclusions[_SOURCE] = reason
            self._move(link, list(link.attempts), Verdict.STALLED, reason)

    def _describe(
        self, link: Link, attempts: list[Attempt], since_s: float, timeout_s: float, now: float
    ) -> Silence:
        halfway_s = since_s + timeout_s / 2
        counter_stands = link.load.steps is not None and link.polled_s >= halfway_s
        return Silence(
            since_s=since_s,
            # A prompt that came well after the silence began cannot be its cause.
            prompt_tokens=sum(
                a.prompt_tokens for a in attempts if not a.tokens and a.began_s < halfway_s
            ),
            # An engine may keep a tool call to itself until it is whole.
            was_streaming=any(a.tokens and not (a.is_paused or a.has_tools) for a in attempts),
            is_warm=all(is_warm(link.engine, link.answered_s.get(a.model), now) for a in attempts),
            counter_stands=counter_stands,
            ignores_polls=now - link.asked_s >= timeout_s / 2 or link.replica.state == "silent",
        )

    @staticmethod
    def _move(link: Link, attempts: list[Attempt], verdict: Verdict, reason: str) -> None:
        """With nowhere else to go, a request loses nothing by waiting."""
        for attempt in attempts:
            if attempt in link.attempts and attempt.could_move:
                attempt.stop(verdict, reason)

    def _keep_probing(self, link: Link, watch: _Watch, timeout_s: float) -> None:
        if watch.probe is None or watch.probe.done():
            watch.probe = asyncio.create_task(self._probe(link, watch, timeout_s))

    async def _probe(self, link: Link, watch: _Watch, timeout_s: float) -> None:
        """A task that ends and is still `watch.probe` went unanswered."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(timeout_s * 2):
                reply = await probe(link, watch.model, 1)
            # An engine that finds fault with the probe itself must not be convicted by it.
            if reply.status < 500 and reply.status != 429:
                watch.probe, watch.moved_s = None, monotonic()
                if link.replica.exclusions.pop(_SOURCE, None):
                    line = f"replica {link.replica.name!r} makes tokens again"
                    self._traffic.fleet.tell(link.replica, "info", line)
                    self._traffic.dispatch()
