"""The schema seen as a tree of keys, and the known key nearest to an unknown one."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from backstay.config.schema import Config, Section


def choices(annotation: Any) -> list[Any]:
    """The types that an annotation allows, less None and validators."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return choices(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in choices(member)]
    return [] if annotation is NoneType else [annotation]


def is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def sections(
    section: type[Section] = Config, path: str = ""
) -> Iterator[tuple[str, type[Section]]]:
    """Every section with its path, such as `tenants.NAME.rate`. The top level's is empty."""
    yield path, section
    for key, field in section.model_fields.items():
        if inner := inner_section(field):
            yield from sections(inner[1], f"{path}.{key}{inner[0]}".removeprefix("."))


def inner_section(field: FieldInfo) -> tuple[str, type[Section]] | None:
    """The section that a key holds, with how it holds it: directly, `[]` or `.NAME`."""
    kind = choices(field.annotation)[0]
    step = {list: "[]", dict: ".NAME"}.get(get_origin(kind), "")
    if step:
        kind = get_args(kind)[-1]
    return (step, kind) if is_section(kind) else None


def nearest_key(key: str, section: type[Section]) -> str | None:
    """A mend for a misspelt or misplaced key, or None if it is like no known key."""
    spelt = re.sub(r"[- ]", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key[:64])).lower()
    here = list(section.model_fields)
    homes: dict[str, list[str]] = {}
    for path, other in sections():
        for name in other.model_fields:
            homes.setdefault(name, []).append(f"under {path}" if path else "at the top level")
    slip = get_close_matches(spelt, here, n=1, cutoff=0.85)
    anywhere = slip or get_close_matches(spelt, homes, n=1, cutoff=0.85)
    found = anywhere or get_close_matches(spelt, here, n=1)
    found = found or [name for name in here if spelt in name.split("_")]
    found = found or get_close_matches(spelt, homes, n=1, cutoff=0.7)
    if not found:
        return None
    if found[0] in here:
        return f"did you mean {found[0]}?"
    mend = f"{found[0]} belongs {' or '.join(homes[found[0]])}"
    if near := get_close_matches(spelt, here, n=1):
        mend += f"; the nearest key here is {near[0]}"
    return mend
