"""Finds everything in a request that reaches the model, and bounds its size without a tokenizer."""

from typing import Any

from msgspec import Struct

from backstay.wire.refusal import invalid

MAX_DEPTH = 128

# What a chat template may add beyond the text: usually, and at most.
_TEMPLATE_TOKENS = 16
_MOST_TEMPLATE_TOKENS = 256
_MOST_TOKENS_PER_KEY = 6

_FRAME, _ASIDE, _MEDIA = range(3)
_KEYS = {
    # The frame of a conversation, of which only the values reach the model.
    **dict.fromkeys(("role", "content", "type", "text", "output"), _FRAME),
    # Templates often leave these out, so they cannot show that a prompt is too long.
    **dict.fromkeys(
        ("reasoning", "reasoning_content", "thinking", "signature", "encrypted_content"), _ASIDE
    ),
    # A picture's bytes say nothing about its tokens.
    **dict.fromkeys(("image_url", "image", "image_embeds", "video_url", "source"), _MEDIA),
    **dict.fromkeys(("input_audio", "audio_url", "file", "file_data", "multimodal_data"), _MEDIA),
}


def _byte_class(byte: int) -> int:
    character = chr(byte)
    if byte > 127:
        return ord("u")
    if character.isalpha():
        return ord("A" if character.isupper() else "a")
    return ord("0" if character.isdigit() else " " if character == " " else ".")


_CLASSES = bytes(map(_byte_class, range(256)))


class Estimate(Struct, gc=False):
    """Tokens of text. Media are counted apart, since their cost depends on the model."""

    floor: int  # no ordinary tokenizer makes fewer
    likely: int
    ceiling: int  # no tokenizer makes more than one token of a byte
    media: int
    frame: int  # the part of `likely` that is not in the text: token ids, roles and punctuation


class Prompt:
    """The text, token ids and media of one request, gathered field by field."""

    __slots__ = ("_asides", "_keys", "_media", "_numbers", "_texts")

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._asides: list[str] = []
        self._keys = self._numbers = self._media = 0

    def add(self, value: Any, in_frame: bool, depth: int = 1) -> None:
        """Outside the frame, as in a tool's schema, a key named `image` is only more text."""
        kind = type(value)
        if kind is str:
            self._texts.append(value)
        elif kind is not dict and kind is not list:
            self._numbers += 1
        elif depth >= MAX_DEPTH:
            raise too_deep()
        elif kind is list:
            for item in value:
                self.add(item, in_frame, depth + 1)
        else:
            self._keys += len(value)
            for key, item in value.items():
                role = _KEYS.get(key) if in_frame else None
                if role == _MEDIA and _is_text(key, item, value):
                    role = _FRAME
                if role is None:
                    self._texts.append(key)
                elif role == _MEDIA:
                    self._media += item is not None
                    continue
                if type(item) is str:
                    (self._asides if role == _ASIDE else self._texts).append(item)
                else:
                    self.add(item, role is not None, depth + 1)

    def text(self) -> str:
        return "\n".join(self._texts + self._asides)

    def estimate(self, scan_above_bytes: float) -> Estimate:
        """A prompt of fewer bytes than any limit has tokens is judged by its length alone."""
        text, keys, numbers = "\n".join(self._texts), self._keys, self._numbers
        size = len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
        frame, ceiling = numbers, size + numbers + 2
        if keys:
            frame += keys * 2 + _TEMPLATE_TOKENS
            ceiling += keys * _MOST_TOKENS_PER_KEY + _MOST_TEMPLATE_TOKENS
        if ceiling > scan_above_bytes:
            floor, likely = _scan(text)
            floor += numbers // 2 if keys else numbers  # a bare list of numbers is token ids
        else:
            floor, likely = 0, (len(text) + 3) // 4 + (size - len(text)) * 2 // 3
        for aside in self._asides:
            likely += _scan(aside)[1]
            ceiling += len(aside.encode(errors="surrogatepass"))
        return Estimate(floor, likely + frame, ceiling, self._media, frame)


def estimate_json(data: bytes) -> Estimate:
    """For a chat of plain text, from its size alone. Its JSON stands in for its template."""
    likely = len(data) // (4 if data.isascii() else 2)
    return Estimate(0, likely, len(data) + _MOST_TEMPLATE_TOKENS, 0, _TEMPLATE_TOKENS)


def _is_text(key: str, item: object, part: dict[str, Any]) -> bool:
    """`source` and `file` are common words, and Anthropic's `source` may also hold plain text."""
    if key not in ("source", "file"):
        return False
    if part.get("type") not in ("image", "document", "file") or not isinstance(item, dict):
        return True
    return item.get("type") in ("text", "content")


def _scan(text: str) -> tuple[int, int]:
    """The fewest and the likely tokens, from the kinds of character that the text holds."""
    classes = text.encode(errors="surrogatepass").translate(_CLASSES)
    capitals, digits = classes.count(b"A"), classes.count(b"0")
    marks, spaces, wide = classes.count(b"."), classes.count(b" "), classes.count(b"u")
    letters = len(classes) - digits - marks - spaces - wide
    words = classes.count(b" a") + classes.count(b" A")
    floor = max(words // 2, (letters + digits) // 16) + wide // 12 + marks // 64
    likely = max(words, letters / 4) + capitals * 0.3 + digits + marks * 0.7 + wide * 0.5
    return floor, int(likely + (spaces - words) / 8) + 1


def too_deep() -> Exception:
    return invalid(f"The JSON is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise too_deep()
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, depth + 1)
