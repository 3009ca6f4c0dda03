"""Samples live answers for signs of corruption. Its work does not grow with the traffic."""

import random
from collections.abc import Callable, Collection
from typing import TypeVar

from backstay.engines.replies import parse
from backstay.gateway.attempt import Attempt
from backstay.gateway.bugs import log_bug
from backstay.gateway.fleet import Link
from backstay.policy.canary_signs import TAIL_CHARS, ends_in_repetition, looks_broken
from backstay.wire import sse
from backstay.wire.transcript import Transcript

EVERY_S = 1.0
MOST_REPLICAS = 16
MOST_STREAMS = 4  # of each replica
MOST_BYTES = 2**16  # a larger body or event is not decoded on the loop

T = TypeVar("T")


class Lookout:
    def __init__(self, alarm: Callable[[Link], None]) -> None:
        self._alarm = alarm
        self._reported: set[Attempt] = set()  # one long answer is one reason

    def look(self, links: Collection[Link]) -> None:
        self._reported = {a for a in self._reported if a in a.link.attempts}
        for link in _some(links, MOST_REPLICAS):
            link.tap = link.tap or self._see_finish
            streams = [a for a in link.attempts if a.tokens and a not in self._reported]
            for attempt in _some(streams, MOST_STREAMS):
                if attempt.transcript is not None and _repeats(attempt.transcript):
                    self._report(attempt)
                else:
                    attempt.tap(self._see_event)

    def _see_event(self, attempt: Attempt, event: bytes) -> None:
        if len(event) <= MOST_BYTES:
            self._see(attempt, lambda: looks_broken(parse(sse.field(event, b"data") or b"")))

    def _see_finish(self, attempt: Attempt) -> None:
        attempt.link.tap = None
        if (transcript := attempt.transcript) is not None:
            self._see(attempt, lambda: _repeats(transcript))
        elif attempt.api.output_fields and len(attempt.held) <= MOST_BYTES:
            self._see(attempt, lambda: looks_broken(parse(attempt.held)))

    def _see(self, attempt: Attempt, is_odd: Callable[[], bool]) -> None:
        try:
            if attempt not in self._reported and is_odd():
                self._report(attempt)
        except Exception as error:  # this runs inside the relay, which must go on
            log_bug(error)

    def _report(self, attempt: Attempt) -> None:
        self._reported.add(attempt)
        self._alarm(attempt.link)


def _repeats(transcript: Transcript) -> bool:
    # A stream that cannot be resumed remembers only its latest tokens, and `text` drops those.
    latest = ["".join(parts[-TAIL_CHARS:]) for parts in (transcript.content, transcript.reasoning)]
    return any(map(ends_in_repetition, latest)) or any(
        ends_in_repetition(transcript.text(kind)) for kind in ("content", "reasoning")
    )


def _some(population: Collection[T], most: int) -> list[T]:
    return random.sample(list(population), min(most, len(population)))
