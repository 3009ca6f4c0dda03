"""Reads one replica's pace from what is running on it, at no cost to the relay."""

from statistics import median_low

from backstay.gateway.attempt import Attempt
from backstay.gateway.fleet import Link
from backstay.policy.pace import Measure, Pace
from backstay.policy.stalls import UNMEASURED_S_PER_TOKEN

_MOST_STREAMS = 32
_LEAST_TOKENS = 4  # of a new stream, or of a plain call


class PaceReader:
    def __init__(self, now: float) -> None:
        self._read_s = now
        self._marks: dict[Attempt, tuple[int, float]] = {}  # tokens, and when they were counted
        self._batches: tuple[int, float] | None = None

    def read(self, link: Link, now: float) -> list[Pace]:
        """The best measure first."""
        replica, last, paces = link.replica, link.finished, []
        prefill_tokens = sum(a.prompt_tokens for a in link.attempts if self._was_prefilling(a))
        self._read_s = now

        def add(of: Attempt, by: Measure, s: float, prefill: float, *, sure: bool = True) -> None:
            served = replica.models.get(of.model)
            model = (served and served.parent) or of.model
            paces.append(Pace(model, by, s, replica.slots, replica.tokens, prefill, now, sure))

        if gaps := self._read_streams(link, now):
            middle = median_low(gaps.values())
            add(next(a for a in gaps if gaps[a] == middle), "events", middle, prefill_tokens)
        oldest = min(link.attempts, key=lambda attempt: attempt.began_s, default=None)
        if (batches := self._read_batches(link)) and oldest and oldest.api.output_fields:
            batch_s, since_s = batches
            add(oldest, "batches", batch_s, prefill_tokens, sure=oldest.began_s <= since_s)
        tokens = last.answer.output_tokens if last and not last.is_stream else None
        if last and tokens and tokens >= _LEAST_TOKENS:
            # Its own prompt's time is spread over its output, here scaled to a usual answer.
            prefill_tokens += last.prompt_tokens * 64 // tokens
            add(last, "calls", (last.ended_s - last.began_s) / tokens, prefill_tokens)
        return [pace for pace in paces if pace.s_per_token > 0]

    def _was_prefilling(self, attempt: Attempt) -> bool:
        if attempt.tokens:
            return attempt.first_token_s > self._read_s
        # A plain call does not say when its prompt has been read.
        read_by_s = attempt.began_s + attempt.prompt_tokens * UNMEASURED_S_PER_TOKEN
        return attempt.is_stream or not attempt.api.output_fields or read_by_s > self._read_s

    def _read_streams(self, link: Link, now: float) -> dict[Attempt, float]:
        """A stream that is silent gives no reading: silence is for the stall rule to judge."""
        gaps, marks = {}, dict[Attempt, tuple[int, float]]()
        for attempt in link.attempts:
            # A caller who reads slowly holds its own stream up.
            if not attempt.tokens or attempt.is_paused or len(marks) >= _MOST_STREAMS:
                continue
            mark = self._marks.get(attempt)
            tokens, since_s = marks[attempt] = mark or (1, attempt.first_token_s)
            if attempt.tokens - tokens >= (1 if mark else _LEAST_TOKENS):
                gaps[attempt] = (now - since_s) / (attempt.tokens - tokens)
                marks[attempt] = attempt.tokens, now
        self._marks = marks
        return gaps

    def _read_batches(self, link: Link) -> tuple[float, float] | None:
        """The time of a batch, and since when."""
        load, before = link.load, self._batches
        if load.batches is None or not load.running:
            self._batches = None
        elif before is None or load.batches != before[0]:
            self._batches = load.batches, link.polled_s
            if before is not None and load.batches > before[0]:
                return (link.polled_s - before[1]) / (load.batches - before[0]), before[1]
        return None
