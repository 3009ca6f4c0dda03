"""What a simulated engine is: its dialect, its size and its speed."""

import math
from dataclasses import dataclass

from backstay.records.problem import Problem

ENGINES = ("vllm", "sglang", "llamacpp")
MAX_ADAPTERS = 256
_MAX_SLOTS = 65_536
_MAX_TOKENS = 2**31


@dataclass(frozen=True, kw_only=True)
class SimSettings:
    engine: str = "vllm"
    model: str = "sim"
    slots: int = 16
    context_tokens: int = 131_072
    kv_tokens: int | None = None
    max_waiting: int | None = None
    prefill_tokens_per_s: float = 20_000
    prefill_chunk_tokens: int = 2048
    token_gap_s: float = 0.02
    answer_tokens: int = 64
    reasoning_tokens: int = 0
    logprob_drift: float = 0
    api_key: str | None = None
    load_s: float = 0
    idle_timeout_s: float = 5
    adapters: tuple[str, ...] = ()
    remote_control: bool = False

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise Problem(f"engine {self.engine!r} is unknown: choose {', '.join(ENGINES)}")
        if not all(name and name.isprintable() for name in (self.model, *self.adapters)):
            raise Problem("a model's or adapter's name is empty or unprintable: write plain text")
        if len(self.adapters) > MAX_ADAPTERS:
            raise Problem(f"there are too many adapters: name at most {MAX_ADAPTERS}")
        for name, low, high in (
            ("slots", 1, _MAX_SLOTS),
            ("context_tokens", 2, _MAX_TOKENS),
            ("kv_tokens", self.context_tokens, math.inf),
            ("max_waiting", 0, math.inf),
            ("prefill_tokens_per_s", 1, math.inf),
            ("prefill_chunk_tokens", 1, _MAX_TOKENS),
            ("token_gap_s", 0, 3600),
            ("answer_tokens", 1, _MAX_TOKENS),
            ("reasoning_tokens", 0, _MAX_TOKENS),
            ("logprob_drift", 0, 1),
            ("load_s", 0, 86_400),
            ("idle_timeout_s", 0.001, 86_400),
        ):
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                span = f"{low} or more" if high == math.inf else f"from {low} to {high}"
                raise Problem(f"{name} is {value}: write a number {span}")

    @property
    def kv_capacity_tokens(self) -> int:
        """Unless set: 16,384 tokens for each slot, and never less than one full context."""
        return self.kv_tokens or max(self.context_tokens, self.slots * 16_384)

    @property
    def waiting_bound(self) -> int:
        return 10_000 if self.max_waiting is None else self.max_waiting
