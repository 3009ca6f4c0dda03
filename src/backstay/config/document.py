"""A config file's bytes, as YAML nodes that know their lines."""

import codecs
import re
import sys
import warnings
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import Node
from ruamel.yaml.reader import ReaderError

from backstay.config.faults import Fault, Origins, printable
from backstay.records.problem import Problem

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
CURLY_QUOTES = "“”„‘’«»"

_QUOTE_IT = "put the value in quotes"
_ALIGN = "line it up with its neighbours, and check the colons, dashes and quotes"
# The parser's own messages quote the text, which may be a key, so none is passed on.
_SYNTAX = {
    "undefined alias": f"a * refers to no anchor above it; define the anchor, or {_QUOTE_IT}",
    "single document": "a second YAML document starts here; remove the --- line",
    "escape": "a backslash in double quotes starts an escape; use single quotes",
    "quoted scalar": "a quote is never closed; close it",
    "flow sequence": "a [ list ] lacks a comma or its closing bracket; add it",
    "flow mapping": "a { section } lacks a comma or its closing brace; add it",
    "cannot start any token": f"a value starts with a character that YAML reserves; {_QUOTE_IT}",
    "could not find expected ':'": "a key lacks its colon; write `key: value`, with the space",
    "mapping values": "a colon is out of place; check the indentation, and that this line and "
    "the one above read `key: value`",
}


def read_document(path: Path, origins: Origins) -> Node | None:
    """The file's root node, or None if it holds nothing but comments."""
    text = _untab(_decode(_read(path, origins), origins), origins)
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        with warnings.catch_warnings(action="ignore"):  # a reused anchor is valid YAML
            root: Node | None = yaml.compose(text)
        return root
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        fault = Fault((), "this line holds a control character; remove it", line)
    except MarkedYAMLError as error:
        fault = _syntax_fault(error, text.split("\n"))
    except (AssertionError, ValueError, OverflowError):
        # ruamel.yaml has no error of its own for these two.
        fault = Fault((), "the file has a bad %YAML line or \\U escape; remove it", 1)
    raise origins.problem([fault])


def _read(path: Path, origins: Origins) -> bytes:
    name = printable(str(origins.file))
    try:
        if path == Path("-"):
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except IsADirectoryError:
        raise Problem(f"{name}: this is a folder; name the YAML file in it") from None
    except OSError as error:
        raise Problem(f"{name}: {error.strerror}; check the path and its permissions") from None
    if len(data) > MAX_FILE_BYTES:
        raise Problem(f"{name}: a config is at most 1 MB; check that this is the right file")
    return data


def _decode(data: bytes, origins: Origins) -> str:
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        fault = Fault((), "this is not UTF-8 text; save the file as UTF-8", line)
        raise origins.problem([fault]) from None
    return re.sub(r"\r{0,2}\n|\r", "\n", text)


def _untab(text: str, origins: Origins) -> str:
    """Tabs and no-break spaces are spaces, except in indentation, where their width is a guess."""
    faults = []
    for number, line in enumerate(text.split("\n"), 1):
        content = line.lstrip()
        if content[:1] not in ("", "#") and (odd := line[: -len(content)].strip(" ")):
            kind = "a tab" if "\t" in odd else f"a special space (U+{ord(odd[0]):04X})"
            faults.append(Fault((), f"this line is indented with {kind}; use plain spaces", number))
    if faults:
        raise origins.problem(faults)
    return text.replace("\t", " ").replace("\xa0", " ")


def _syntax_fault(error: MarkedYAMLError, lines: list[str]) -> Fault:
    said = f"{error.context} {error.problem}"
    noticed = (error.problem_mark or error.context_mark).line
    began = (error.context_mark or error.problem_mark).line
    if isinstance(error, MaxDepthExceededError):
        text = f"values nest more than {MAX_DEPTH} deep; check the brackets and indentation"
        return Fault((), text, noticed + 1)
    line = lines[min(noticed, len(lines) - 1)]
    if line.lstrip().startswith("```"):
        return Fault((), "this is a Markdown code fence; remove the line", noticed + 1)
    if any(quote in line for quote in CURLY_QUOTES):
        return Fault((), 'YAML does not know curly quotes; write straight ones (")', noticed + 1)
    if "flow" in said and line[: error.problem_mark.column + 1].endswith("${"):
        return Fault((), '${NAME} inside brackets needs quotes; write "${NAME}"', noticed + 1)
    for phrase, text in _SYNTAX.items():
        if phrase in said:
            unclosed = phrase.startswith(("quoted", "flow", "could not"))
            return Fault((), text, (began if unclosed else noticed) + 1)
    return Fault((), f"this line is not valid YAML here; {_ALIGN}", noticed + 1)
