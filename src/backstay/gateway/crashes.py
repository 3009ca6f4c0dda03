"""Gathers the evidence that one request has crashed engines."""

import asyncio
from collections.abc import Iterable
from time import monotonic

from backstay.gateway.attempt import Attempt
from backstay.gateway.fleet import Link
from backstay.policy import poison
from backstay.policy.routing import YIELDING

_STEP_S = 0.02


class Crashes:
    """The replicas whose connection a request lost while it was under suspicion."""

    def __init__(self) -> None:
        self._losses: dict[Link, float] = {}
        self._made_no_progress = False

    @staticmethod
    def suspects(attempt: Attempt, is_stream: bool, now: float) -> bool:
        link = attempt.link
        if not attempt.was_lost or link.replica.exclusions.keys() - YIELDING:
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

    def note(self, attempt: Attempt, is_stream: bool, now: float) -> None:
        if not self._made_no_progress:  # replicas that die together were not crashed in turn
            self._losses = {k: s for k, s in self._losses.items() if now - s > poison.TOGETHER_S}
        self._losses[attempt.link] = now  # so one crash counts once, however often it was met
        self._made_no_progress |= poison.is_suspect(
            tokens=attempt.tokens, is_stream=is_stream, ran_s=now - attempt.began_s, was_alone=False
        )

    @property
    def may_convict(self) -> bool:
        """A lone answer that flowed on each replica is more likely unlucky than poisonous."""
        return len(self._losses) >= poison.CRASHES and self._made_no_progress

    def were_harmless(self, now: float) -> bool:
        """Whether polls have had their time, and found no replica down."""
        return all(
            now - lost_s > poison.CONFIRMED_WITHIN_S
            and not poison.was_crash(lost_s, link.down_s, [])
            for link, lost_s in self._losses.items()
        )

    async def convict(self, fleet: Iterable[Link]) -> bool:
        """Waits briefly for the poll that says whether the last loss was a crash."""
        link, lost_s = max(self._losses.items(), key=lambda loss: loss[1])
        links = list(fleet)
        while not poison.was_crash(lost_s, link.down_s, []):
            if (
                link.polled_s > lost_s + 2 * _STEP_S
                or monotonic() > lost_s + poison.CONFIRMED_WITHIN_S
            ):
                break
            await asyncio.sleep(_STEP_S)
        self._losses = {k: at_s for k, at_s in self._losses.items() if _was_crash(k, at_s, links)}
        return self.may_convict


def _was_crash(link: Link, lost_s: float, links: list[Link]) -> bool:
    own = link.config
    others = [other for other in links if other is not link]
    on_node = [other.down_s for other in others if own.node and other.config.node == own.node]
    in_zone = [other.down_s for other in others if own.zone and other.config.zone == own.zone]
    return all(poison.was_crash(lost_s, link.down_s, domain) for domain in (on_node, in_zone))
