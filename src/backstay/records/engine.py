"""What an engine says about itself. `None` always means unknown, never zero."""

from msgspec import Struct


class ServedModel(Struct, frozen=True):
    name: str
    context_tokens: int | None = None
    parent: str | None = None  # a LoRA adapter's base model
    aliases: tuple[str, ...] = ()  # other names that the engine itself accepts


class Description(Struct, frozen=True):
    """What changes rarely: at a restart, or when an adapter comes or goes."""

    models: tuple[ServedModel, ...]
    slots: int | None = None  # requests that it runs at once
    kv_tokens: int | None = None  # tokens that its KV memory holds


class Load(Struct, frozen=True):
    running: int | None = None
    waiting: int | None = None
    kv_use: float | None = None  # 0 to 1
    steps: int | None = None  # a counter that moves whenever the engine generates
    batches: int | None = None  # a count of its passes, each giving every running request a token
    prefix_query_tokens: int | None = None  # a counter of tokens looked for in its prefix cache
    prefix_hit_tokens: int | None = None  # and of those found there
