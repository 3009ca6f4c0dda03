"""Count a prompt's tokens with the model's own tokenizer. It blocks: keep it off the event loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import tokenizers
from jinja2 import TemplateError

from backstay.engines import tokenizer_files as files
from backstay.engines.chat_template import ChatTemplate
from backstay.engines.replies import dig, items, parse
from backstay.records.problem import Problem

MAX_FILE_BYTES = 128 * 2**20


class Tokenizer:
    def __init__(
        self, encoder: tokenizers.CompiledTokenizer, templates: Mapping[str, ChatTemplate]
    ) -> None:
        self._encoder = encoder
        self._templates = templates

    @classmethod
    def load(cls, name_or_folder: str) -> Self:
        """From a folder, a tokenizer.json or a Hugging Face name. Raises Problem."""
        path = files.locate(name_or_folder)
        return cls(_encoder(path), _templates(path.parent))

    def count_text(self, text: str) -> int:
        """As a completion's whole prompt, so with any token that the model puts before it."""
        return self._count(text, add_special_tokens=True)

    def count_chat(self, fields: Mapping[str, Any]) -> int | None:
        """The text of a chat request, without its pictures and sounds, or None if it cannot say."""
        template = self._templates.get("tool_use") if fields.get("tools") else None
        template = template or self._templates.get("default")
        variables = fields.get("chat_template_kwargs")
        if template is None or fields.get("chat_template") or dig(variables, "chat_template"):
            return None
        try:
            prompt = template.render(fields)
        except Exception:  # a template is a program, run here on any shape that a caller sends
            return None
        # The template writes the special tokens itself.
        return self._count(prompt, add_special_tokens=fields.get("add_special_tokens") is True)

    def _count(self, text: str, *, add_special_tokens: bool) -> int:
        try:
            text.encode()
        except UnicodeEncodeError:  # JSON can hold a lone surrogate, and UTF-8 cannot
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return len(self._encoder.encode(text, add_special_tokens=add_special_tokens))


def _encoder(path: Path) -> tokenizers.CompiledTokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(_read(path) or "")
        # Either would make every long or short prompt the same size.
        tokenizer.truncation = None
        tokenizer.padding = None
        return tokenizer.compile()
    except ValueError as error:
        raise Problem(
            f"{path} is not a tokenizer ({str(error)[:200]!r}). Use the model's own tokenizer.json."
        ) from error


def _templates(folder: Path) -> dict[str, ChatTemplate]:
    settings = _read_object(folder / files.SETTINGS)
    processor = _read_object(folder / files.PROCESSOR_TEMPLATE)
    inline = settings.get("chat_template") or processor.get("chat_template")
    special_tokens = _special_tokens(_read_object(folder / files.SPECIAL_TOKENS))
    special_tokens |= _special_tokens(settings)
    templates = {}
    for name, file in files.TEMPLATES.items():
        if source := _read(folder / file) or _named(inline, name):
            try:
                templates[name] = ChatTemplate(source, special_tokens)
            except (TemplateError, RecursionError, SyntaxError) as error:
                raise Problem(
                    f"The chat template in {folder} is not valid Jinja ({error}). "
                    "Mend it, or leave `tokenizer` out so that the engine counts."
                ) from error
    return templates


def _named(inline: object, name: str) -> str | None:
    """`chat_template` is one template, or a list of named ones."""
    if isinstance(inline, str):
        return inline if name == "default" else None
    found = next((dig(one, "template") for one in items(inline) if dig(one, "name") == name), None)
    return found if isinstance(found, str) else None


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Each is written as its text, or as an object that holds it."""
    texts = {key: dig(value, "content") or value for key, value in settings.items()}
    return {k: text for k, text in texts.items() if k.endswith("_token") and isinstance(text, str)}


def _read_object(path: Path) -> dict[str, Any]:
    text = _read(path)
    value = {} if text is None else parse(text.encode())
    if not isinstance(value, dict):
        raise Problem(f"{path} is not a JSON object. Copy it again from the model.")
    return value


def _read(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        if not path.is_file():
            return None
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Problem(f"{path} is over {MAX_FILE_BYTES >> 20} MB. Name the model's folder.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Problem(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise Problem(f"{path} is not UTF-8 text. Name the model's folder.") from error
