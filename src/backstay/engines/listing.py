"""Turn an engine's list of models into bounded records."""

from collections.abc import Iterable
from typing import Any, TypeGuard

from msgspec.structs import replace

from backstay.engines.dialect import Fetch, NotReady
from backstay.engines.replies import dig, get_object, items, size
from backstay.records.engine import ServedModel

MAX_MODELS = 4096
MAX_ALIASES = 16
MAX_NAME_CHARS = 512  # a model served from a folder is named by its whole path

_CONTEXT_KEYS = ("max_model_len", "context_length", "context_window")


def is_name(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARS and value.isprintable()


async def get_cards(fetch: Fetch) -> list[dict[str, Any]]:
    """The entries of `/v1/models` that have a usable `id`."""
    listed = await get_object(fetch, "/v1/models")
    if "data" not in listed:
        raise NotReady("/v1/models did not answer with a list of models: check the replica's url")
    return [card for card in items(listed["data"])[:MAX_MODELS] if is_name(dig(card, "id"))]


def from_card(card: dict[str, Any]) -> ServedModel:
    name, parent = card["id"], card.get("parent")
    return ServedModel(
        name,
        context_tokens=next(filter(None, (size(card.get(key)) for key in _CONTEXT_KEYS)), None),
        parent=parent if is_name(parent) and parent != name else None,
    )


def catalogue(models: Iterable[ServedModel]) -> tuple[ServedModel, ...]:
    """One record a name, where an adapter has its parent's context and no alias hides a name."""
    named = {model.name: model for model in models if is_name(model.name)}
    if not named:
        raise NotReady("the engine lists no model that it can serve: load one")
    return tuple(_completed(model, named) for model in named.values())


def _completed(model: ServedModel, named: dict[str, ServedModel]) -> ServedModel:
    parent = named.get(model.parent or "")
    aliases = (name for name in model.aliases[:MAX_ALIASES] if is_name(name) and name not in named)
    return replace(
        model,
        context_tokens=model.context_tokens or (parent.context_tokens if parent else None),
        aliases=tuple(dict.fromkeys(aliases)),
    )
