"""Gathers the evidence that one request has crashed engines."""

import asyncio
from collections.abc import Iterable
from time import monotonic

from backstay.gateway.attempt import Attempt
from backstay.gateway.fleet import Link
from backstay.policy import poison

_STEP_S = 0.02


class Crashes:
    """The replicas whose connection a request lost while it was under suspicion."""

    def __init__(self) -> None:
        self._losses: list[tuple[Link, float]] = []

    @staticmethod
    def suspects(attempt: Attempt, is_stream: bool, now: float) -> bool:
        link = attempt.link
        if not attempt.was_lost or link.replica.exclusions:
            return False
        # Those lost with it may have been told of first, and have left already.
        was_alone = not link.attempts and now - link.lost_s > poison.CONFIRMED_WITHIN_S
        link.lost_s = now
        return poison.is_suspect(
            tokens=attempt.tokens,
            is_stream=is_stream,
            ran_s=now - attempt.began_s,
            was_alone=was_alone,
        )

    def note(self, link: Link, now: float) -> None:
        self._losses.append((link, now))

    @property
    def may_convict(self) -> bool:
        return len(self._losses) >= poison.CRASHES

    async def convict(self, fleet: Iterable[Link]) -> bool:
        """Waits briefly for the poll that says whether the last loss was a crash."""
        link, lost_s = self._losses[-1]
        links = list(fleet)
        while not poison.was_crash(lost_s, link.down_s, []):
            if (
                link.polled_s > lost_s + 2 * _STEP_S
                or monotonic() > lost_s + poison.CONFIRMED_WITHIN_S
            ):
                break
            await asyncio.sleep(_STEP_S)
        self._losses = [loss for loss in self._losses if _was_crash(*loss, links)]
        return self.may_convict


def _was_crash(link: Link, lost_s: float, links: list[Link]) -> bool:
    own = link.config
    others = [other for other in links if other is not link]
    on_node = [other.down_s for other in others if own.node and other.config.node == own.node]
    in_zone = [other.down_s for other in others if own.zone and other.config.zone == own.zone]
    return all(poison.was_crash(lost_s, link.down_s, domain) for domain in (on_node, in_zone))
