"""Continuous batching, one step at a time, with no I/O and no clock.

- A sequence runs once a slot is free and its whole prompt fits in KV; first come, first served.
- A step decodes one token for every running sequence and prefills one chunk, oldest first.
  They share the step, so a long prefill slows everyone.
- When a sequence needs a block and none is free, the newest one goes back to the head of the
  queue, and later computes again whatever the prefix cache has lost.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from backstay.sim.kv import BLOCK_TOKENS, KvPool, blocks_for
from backstay.sim.settings import SimSettings

_SLOWDOWN_PER_DOUBLING = 0.05


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and what was generated after it. Its owner appends each new token."""

    tokens: list[str]
    salt: object = None
    paused: bool = False
    # None until it first runs.
    cached_tokens: int | None = None
    computed_tokens: int = 0
    blocks: int = 0
    published_blocks: int = 0
    hashes: list[int] = field(default_factory=list)
    prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    def hash_full_blocks(self) -> None:
        hashes = self.hashes
        for end in range((len(hashes) + 1) * BLOCK_TOKENS, len(self.tokens) + 1, BLOCK_TOKENS):
            before = hashes[-1] if hashes else self.salt
            hashes.append(hash((before, *self.tokens[end - BLOCK_TOKENS : end])))


class Step(NamedTuple):
    duration_s: float
    work: list[tuple[Sequence, int]]


class Scheduler:
    def __init__(self, settings: SimSettings) -> None:
        self._settings = settings
        self.kv = KvPool(blocks_for(settings.kv_capacity_tokens))
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.peak_running = self.peak_waiting = self.peak_blocks = 0
        self.preemptions = self.prompt_tokens = self.prefix_hit_tokens = 0

    def has_room(self, sequences: int) -> bool:
        free_slots = 0 if self.waiting else self._settings.slots - len(self.running)
        return len(self.waiting) + sequences - free_slots <= self._settings.waiting_bound

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        if len(self.waiting) == 1:
            self._admit()
        self.peak_waiting = max(self.peak_waiting, len(self.waiting))

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
        self._admit()

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to do."""
        self._grow()
        settings = self._settings
        work = []
        chunk_left = settings.prefill_chunk_tokens
        decoding = 0
        for sequence in self.running:
            if sequence.paused:
                continue
            behind = len(sequence.tokens) - sequence.computed_tokens
            if behind == 1:
                decoding += 1
                work.append((sequence, 1))
            elif chunk_left:
                chunk = min(behind, chunk_left)
                chunk_left -= chunk
                work.append((sequence, chunk))
        if not work:
            return None
        decode_s = settings.token_gap_s * (1 + _SLOWDOWN_PER_DOUBLING * math.log2(decoding or 1))
        prefill_s = (settings.prefill_chunk_tokens - chunk_left) / settings.prefill_tokens_per_s
        return Step(decode_s + prefill_s, work)

    def finish(self, step: Step) -> list[Sequence]:
        """Apply a step. Each sequence returned must now be given a token or be removed."""
        ready = []
        for sequence, tokens in step.work:
            if sequence not in self.running:
                continue
            sequence.computed_tokens += tokens
            full_blocks = sequence.computed_tokens // BLOCK_TOKENS
            if full_blocks > sequence.published_blocks:
                sequence.hash_full_blocks()
                for block in sequence.hashes[sequence.published_blocks : full_blocks]:
                    self.kv.publish(block)
                sequence.published_blocks = full_blocks
            if sequence.computed_tokens == len(sequence.tokens):
                ready.append(sequence)
        return ready

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._settings.slots:
            sequence = self.waiting[0]
            length = len(sequence.tokens)
            sequence.hash_full_blocks()
            # The last token is always computed: it yields the logits.
            reusable = sequence.hashes[: (length - 1) // BLOCK_TOKENS]
            shared = self.kv.claim(reusable, blocks_for(length))
            if shared is None:
                break
            sequence.blocks, sequence.published_blocks = blocks_for(length), shared
            sequence.computed_tokens = shared * BLOCK_TOKENS
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed_tokens
                self.prompt_tokens += length
                self.prefix_hit_tokens += sequence.computed_tokens
            self.running[self.waiting.popleft()] = None
        self.peak_running = max(self.peak_running, len(self.running))
        self.peak_blocks = max(self.peak_blocks, self.kv.used_blocks)

    def _grow(self) -> None:
        for sequence in [s for s in self.running if len(s.tokens) > s.blocks * BLOCK_TOKENS]:
            while sequence in self.running:
                if self.kv.claim((), 1) is not None:
                    sequence.blocks += 1
                    self.peak_blocks = max(self.peak_blocks, self.kv.used_blocks)
                    break
                self._preempt(next(reversed(self.running)))

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        self.peak_waiting = max(self.peak_waiting, len(self.waiting))

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence]
        published = sequence.published_blocks
        self.kv.release(sequence.hashes[:published], sequence.blocks - published)
