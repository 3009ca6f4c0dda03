"""Write the key reference in config.md from the schema: `python docs/config_reference.py`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from backstay.config import costs, values
from backstay.config.keys import choices, inner_section, sections

PAGE = Path(__file__).with_name("config.md")
MARKER = "<!-- The rest is written by config_reference.py, from the schema. -->\n"

_PARSED = {
    values.parse_duration: "duration",
    values.parse_size: "size",
    values.parse_address: "address",
    values.parse_url: "URL",
    costs.parse_decimal: "decimal",
    costs.parse_date: "date",
}
_PLAIN = {bool: "switch", int: "whole number", float: "number", str: "text", Path: "path"}


def page() -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n".join(_lines()) + "\n"


def _lines() -> Iterator[str]:
    for path, section in sections():
        yield f"\n### `{path}`\n" if path else "\n### Top level\n"
        yield "| Key | Type | Default | Meaning |\n|---|---|---|---|"
        for key, field in section.model_fields.items():
            meaning = " ".join((field.description or "").split()).replace("|", r"\|")
            if inner := inner_section(field):
                kind = {"": "section", "[]": "list of sections", ".NAME": "sections by name"}
                below = f"{path}.{key}{inner[0]}".removeprefix(".")
                default = "required" if field.is_required() else ""
                yield f"| `{key}` | {kind[inner[0]]} | {default} | See `{below}`. |"
            else:
                name = _type(field.rebuild_annotation())
                yield f"| `{key}` | {name} | {_default(field, name)} | {meaning} |"


def _parsed(annotation: Any) -> str | None:
    if name := _PARSED.get(getattr(annotation, "func", None)):  # type: ignore[arg-type]
        return name
    return next(filter(None, map(_parsed, get_args(annotation))), None)


def _type(annotation: Any) -> str:
    names = []
    for kind in choices(annotation):
        if get_origin(kind) is list:
            names.append(f"list of {_type(get_args(kind)[0])}")
        elif get_origin(kind) is Literal:
            names.append(", ".join(f"`{choice}`" for choice in get_args(kind)))
        else:
            names.append(_parsed(annotation) or _PLAIN[kind])
    return "; or ".join(names)


def _default(field: FieldInfo, kind: str) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if value is None or value == []:
        return ""
    units = {
        "duration": {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001},
        "size": {"GB": 2**30, "MB": 2**20, "B": 1},
    }
    for unit, size in units.get(kind, {}).items():
        if value % size == 0:
            return f"`{value / size:g}{unit}`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


if __name__ == "__main__":
    PAGE.write_text(page())
