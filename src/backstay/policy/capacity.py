"""How much one replica can take: configured, reported by its engine, or learned from its load.

The aim is a replica that is just full, so that waiting happens in the gateway, where it is fair.
Learning starts low and grows while the limit is reached and the engine keeps up. It falls to what
the engine really runs when the engine's own queue stands or its KV memory is full.
"""

import math

from backstay.records.engine import Description, Load
from backstay.records.status import CapacitySource

_FIRST_SLOTS = 8
_BLIND_SLOTS = 256  # for an engine that shows no queue, and can only say "busy"
_MOST_BELIEVED_SLOTS = 64  # SGLang reports thousands, which is only a ceiling
_MOST_SLOTS = 65536
_STANDING_S = 0.5  # a briefer queue is only requests waiting for their prefill
_FIRST_HOLD_S, _LONGEST_HOLD_S = 2.0, 30.0
_TRUST_S = 600.0  # in a ceiling, before it is tried again at the cost of kept room
_KV_FULL, _KV_ROOMY, _KV_LEGIBLE = 0.95, 0.9, 0.2


class Capacity:
    def __init__(self, slots: int | None, tokens: float, *, tokens_are_its_own: bool) -> None:
        """Tokens configured for this very replica override what its engine says."""
        self._learns_tokens = not tokens_are_its_own
        self.kept_slots = 0  # for promised throughput
        self._cut_s = -math.inf
        self._configured_slots = slots
        self._configured_tokens = tokens
        self._reported_slots: int | None = None
        self._kv_tokens: float | None = None
        self._learned_slots: int | None = None
        self._step = 0  # 0 doubles; after a cut, growth starts again from one slot
        self._queued_since_s: float | None = None
        self._most_running = 0
        self._hold_s = _FIRST_HOLD_S
        self._held_until_s = -math.inf
        self._last_cut: int | None = None
        self._ceiling: int | None = None
        self.slots = slots or _FIRST_SLOTS
        self.tokens = tokens
        # What the engine's memory holds. Unlike an operator's cap, nothing may go past it.
        self.memory_tokens = tokens if tokens_are_its_own else math.inf

    def reconfigure(self, fresh: "Capacity") -> None:
        """Take what is configured from `fresh`, and keep what has been learned."""
        if not (self._learns_tokens and fresh._learns_tokens):
            self.memory_tokens = fresh.memory_tokens
        self._learns_tokens = fresh._learns_tokens
        self._configured_slots = fresh._configured_slots
        self._configured_tokens = fresh._configured_tokens
        self.tokens = min(self._configured_tokens, self.memory_tokens)
        self._apply()

    @property
    def source(self) -> CapacitySource:
        if self._configured_slots:
            return "configured"
        is_reported = self._learned_slots and self._learned_slots >= (self._reported_slots or 2**62)
        return "reported" if is_reported else "learned"

    def hold_to(self, slots: int | None) -> None:
        """For a slow start. What has been learned is kept, and applies again with None."""
        self._ceiling = slots
        self._apply()

    def wants_reading(self, in_flight: int, now: float) -> bool:
        """Whether a fresh reading could change the limit, so that polling should hurry."""
        if self._configured_slots or self._ceiling:
            return False
        can_grow = now >= self._held_until_s and self.slots != self._reported_slots
        return self._queued_since_s is not None or (can_grow and self._is_full(in_flight, now))

    def describe(self, description: Description) -> None:
        if description.slots != self._reported_slots:
            slots = self._reported_slots = description.slots
            self._learned_slots = slots if slots and slots <= _MOST_BELIEVED_SLOTS else None
        self._kv_tokens = description.kv_tokens
        self._apply()

    def observe(self, load: Load, peak_in_flight: int, tokens_in_flight: int, now: float) -> None:
        """`peak_in_flight` is the most that the gateway had there since the last reading."""
        if self._learned_slots is None:
            self._learned_slots = _BLIND_SLOTS if load.waiting is None else _FIRST_SLOTS
        kv_use = load.kv_use or 0.0
        if load.waiting and load.running:
            self._watch_queue(load.running, kv_use, now)
        elif not (load.waiting or self._ceiling):
            self._queued_since_s = None
            is_full = self._is_full(peak_in_flight, now)
            if is_full and kv_use < _KV_ROOMY and now >= self._held_until_s:
                self._learned_slots = self.slots + min(self._step or self.slots, self.slots)
                self._step *= 2
        if self._learns_tokens:
            self._learn_tokens(kv_use, tokens_in_flight)
        self._apply()

    def note_busy(self, in_flight: int, now: float) -> None:
        """The engine refused a request while it held `in_flight` others."""
        if in_flight * 2 >= min(self.slots, _FIRST_SLOTS):
            self._cut(in_flight, now)
            self._apply()

    def _is_full(self, in_flight: int, now: float) -> bool:
        """Room that is kept and idle would otherwise stop the limit from ever being reached."""
        return in_flight + (self.kept_slots if now - self._cut_s >= _TRUST_S else 0) >= self.slots

    def _watch_queue(self, running: int, kv_use: float, now: float) -> None:
        if self._queued_since_s is None or running > self._most_running:
            self._queued_since_s, self._most_running = now, running
        if kv_use >= _KV_FULL or now - self._queued_since_s >= _STANDING_S:
            self._cut(self._most_running, now)
            self._queued_since_s = None

    def _cut(self, slots: int, now: float) -> None:
        if slots < self.slots:
            # Meeting the same ceiling again means that it is real, so try it less often.
            again = slots == self._last_cut
            self._hold_s = min(self._hold_s * 2, _LONGEST_HOLD_S) if again else _FIRST_HOLD_S
            self._learned_slots = self._last_cut = slots
        self._held_until_s, self._cut_s = now + self._hold_s, now
        self._step = 1

    def _learn_tokens(self, kv_use: float, tokens_in_flight: int) -> None:
        """Requests that share a prefix share its memory, so more fits than the engine states."""
        fitting = 0.0
        if kv_use > 0 and (self._kv_tokens or kv_use >= _KV_LEGIBLE):
            fitting = tokens_in_flight * min(_KV_ROOMY / kv_use, 2)
        self.memory_tokens = max(fitting, self._kv_tokens or 0) or math.inf
        self.tokens = min(self._configured_tokens, self.memory_tokens)

    def _apply(self) -> None:
        learned = min(self._learned_slots or _FIRST_SLOTS, self._reported_slots or _MOST_SLOTS)
        slots = self._configured_slots or learned
        self.slots = min(slots, self._ceiling or slots)
