"""Turn YAML nodes into plain values of the shape that the schema wants.

Every scalar stays the text that was written, and the schema gives it its type. So `1.10` and
`2026-12-01` survive as versions, and a number may come from the environment. The walk follows the
schema, not the file, so it is only as deep as the schema is.
"""

import os
import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from backstay.config.document import CURLY_QUOTES, MAX_DEPTH
from backstay.config.faults import Fault, Origins, Place
from backstay.config.keys import choices, inner_section, is_section, nearest_key
from backstay.config.schema import Config, Replica, Section

MAX_VALUES = 200_000  # once aliases are followed
MAX_CHARACTERS = 2**23  # once aliases and ${NAME} are followed
MAX_UNKNOWN_KEYS = 100  # each costs a search for the nearest key

_YAML = "tag:yaml.org,2002:"
_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")
_SWITCHES = {"true", "false", "yes", "no", "on", "off"}
_NO_VALUE = "there is no value; write one (in quotes if it starts with # or &), or remove the key"

_Entries = dict[str, tuple[Node, Node]]


class _Unusable(Exception):
    """A value that cannot be read. The message is its fault's text."""


class Shaper:
    """One walk over a document. A value with a fault comes back as None."""

    def __init__(self, origins: Origins, folder: Path) -> None:
        self.faults: list[Fault] = []
        self.written: set[Place] = set()  # scalars that owe nothing to the environment
        self._origins = origins
        self._folder = folder
        self._values = self._characters = self._unknown_keys = 0

    def shape(self, root: Node) -> dict[str, Any]:
        shaped: dict[str, Any] | None = self._value(root, Config, (), root)
        if shaped is None:
            raise self._origins.problem(self.faults)
        return shaped

    def _value(self, node: Node, annotation: Any, place: Place, start: Node) -> Any:
        self._origins.lines[place] = _line(start)
        self._spend(place)
        kinds = choices(annotation)
        kind = kinds[0]
        try:
            if not str(node.tag).startswith(_YAML):
                raise _Unusable("a leading ! makes a YAML tag; put the value in quotes")
            if is_section(kind):
                return self._section(node, kind, place)
            if get_origin(kind) is dict:
                return self._named(node, get_args(kind)[1], place)
            if bool in kinds[1:] and isinstance(node, ScalarNode):
                text = self._text(node, place).lower()
                return text if text in _SWITCHES else [text]
            if int in kinds[1:] and isinstance(node, ScalarNode):  # a list, or how many
                text = self._text(node, place)
                return text if re.fullmatch(r"[-+.,0-9 ]+", text) else [text]
            if get_origin(kind) is list:
                return self._list(node, get_args(kind)[0], place)
            text = self._text(node, place)
            if get_origin(kind) is Literal:
                return text.lower()
            return absolute(text, self._folder) if kind is Path else text
        except _Unusable as error:
            self.faults.append(Fault(place, str(error)))
            return None

    def _section(self, node: Node, section: type[Section], place: Place) -> dict[str, Any]:
        if section is Replica and isinstance(node, ScalarNode):
            return {"url": self._text(node, place)}
        fields = section.model_fields
        example = next(iter(fields))
        shaped = {}
        for key, (key_node, value) in self._entries(node, place, example).items():
            if key not in fields:
                self._unknown(key_node, value, section, place)
            elif not _means_default(value, fields[key]):
                shaped[key] = self._value(value, fields[key].annotation, (*place, key), key_node)
        return shaped

    def _named(self, node: Node, annotation: Any, place: Place) -> dict[str, Any]:
        shaped = {}
        for name, (name_node, value) in self._entries(node, place, "NAME").items():
            if isinstance(value, ScalarNode) and not _is_null(value):
                # The name is left out, since `sk-...: acme` is a likely way to get here.
                text = "a name here has one value, not settings; write `NAME: {key: value}`"
                self.faults.append(Fault(place, text, _line(name_node)))
            elif "${" in name:
                text = "${NAME} works in values, not in names; write the name out"
                self.faults.append(Fault(place, text, _line(name_node)))
            else:
                shaped[name] = self._value(value, annotation, (*place, name), name_node)
        return shaped

    def _list(self, node: Node, annotation: Any, place: Place) -> list[Any]:
        if isinstance(node, MappingNode):
            raise _Unusable("a list is wanted; start each item with `- `")
        items = node.value if isinstance(node, SequenceNode) else [node]
        return [self._value(item, annotation, (*place, i), item) for i, item in enumerate(items)]

    def _text(self, node: Node, place: Place) -> str:
        if not isinstance(node, ScalarNode):
            raise _Unusable("one value is wanted; remove the list or the keys under it")
        if _is_null(node) or not node.value.strip():
            raise _Unusable(_NO_VALUE)
        _refuse_curly_quotes(node)
        self._spend(place, len(node.value))
        names = []

        def look_up(match: re.Match[str]) -> str:
            if match[0] == "$${":
                return "${"
            if not match[1]:
                raise _Unusable("a ${ is not of the form ${NAME}; mend it, or write $${ for ${")
            names.append(match[1])
            value = os.environ.get(match[1], "")
            self._spend(place, len(value))
            return value

        text = _REFERENCE.sub(look_up, node.value).strip()
        if unset := [name for name in dict.fromkeys(names) if name not in os.environ]:
            raise _Unusable(f"the environment has no {' or '.join(unset[:5])[:200]}; export it")
        if not text:
            raise _Unusable(f"the environment's {names[0][:200]} is empty; give it a value")
        if re.search("[\x00-\x1f\ud800-\udfff]", text):
            raise _Unusable("the value holds a line break or a control character; remove it")
        if not names:
            self.written.add(place)
        return text

    def _entries(self, node: Node, place: Place, example: str, depth: int = 0) -> _Entries:
        """A mapping's own entries, over those that it merges with `<<`."""
        if _is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            found = "a list" if isinstance(node, SequenceNode) else "one value"
            raise _Unusable(f"this is {found}, where keys are wanted; write `{example}: ...`")
        if depth > MAX_DEPTH:
            raise _Unusable(f"<< merges loop or nest over {MAX_DEPTH} deep; write the keys out")
        merged: _Entries = {}
        own: _Entries = {}
        for key, value in node.value:
            self._spend(place)
            try:
                if not isinstance(key, ScalarNode):
                    raise _Unusable("a key is not plain text; check the brackets and braces")
                _refuse_curly_quotes(key)
            except _Unusable as error:
                self.faults.append(Fault(place, str(error), _line(key)))
                continue
            if str(key.tag) == _YAML + "merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    self._spend(place)
                    for name, entry in self._entries(source, place, example, depth + 1).items():
                        merged.setdefault(name, entry)
            elif key.value in own:
                text = f"this key is also on line {_line(own[key.value][0])}; keep one of the two"
                self.faults.append(Fault(_shown(place, key, value), text, _line(key)))
            else:
                own[key.value] = key, value
        return merged | own

    def _unknown(self, key: Node, value: Node, section: type[Section], place: Place) -> None:
        self._unknown_keys += 1
        name, colon, _ = key.value.partition(":")
        mend = nearest_key(name, section) if self._unknown_keys <= MAX_UNKNOWN_KEYS else None
        if colon and name in section.model_fields:
            place, text = (*place, name), "the colon lacks its space; write `key: value`"
        elif mend and not colon and len(name) <= 40:
            place, text = (*place, name), f"unknown key; {mend}"
        else:
            place = _shown(place, key, value)
            text = f"unknown key; the keys here are {', '.join(section.model_fields)}"
        self.faults.append(Fault(place, text, _line(key)))

    def _spend(self, place: Place, characters: int = 0) -> None:
        self._values += not characters
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            text = f"the config expands past {MAX_VALUES:,} values or 8 MB; use fewer aliases"
            raise self._origins.problem([Fault(place, text)])


def absolute(path: str | Path, folder: Path) -> Path:
    return folder / os.path.expanduser(path)


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and str(node.tag) == _YAML + "null"


def _means_default(node: Node, field: FieldInfo) -> bool:
    """`null` always does. A blank does only where it can mean nothing but "none of these"."""
    return _is_null(node) and bool(node.value or inner_section(field) or field.default == [])


def _refuse_curly_quotes(node: ScalarNode) -> None:
    if not node.style and node.value and node.value[0] in CURLY_QUOTES:
        raise _Unusable('YAML does not know curly quotes; write straight ones (")')


def _shown(place: Place, key: Node, value: Node) -> Place:
    """A key's place, or its parent's if it could be a secret pasted where a key belongs."""
    wordlike = re.fullmatch(r"[a-z_]{1,24}", key.value) and not _is_null(value)
    return (*place, key.value) if wordlike or isinstance(value, MappingNode) else place
