"""A tokenizer with no vocabulary file: one pattern cuts text, and an id spells its token out.

Ids need no table, so every simulated engine reads the ids that any other wrote.
"""

import re
import sys
from functools import lru_cache

from backstay.sim.refusal import Refusal

TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
PICTURE = "<|image|>"
THINK_START = "<think>"
THINK_END = "</think>"
CALL_START = "<tool_call>"
MAX_CHARACTERS = 8_000_000

_FIXED = (TURN_START, TURN_END, PICTURE, THINK_START, THINK_END, CALL_START, "\n\n", "    ")
_TOKEN = re.compile(
    r" ?(?:[A-Z]{2,4}|[A-Za-z](?:[a-z]{0,5}(?![a-z])|[a-z]{3}))|"
    + "|".join(map(re.escape, _FIXED))
    + r"| ?[^\s<]|.",
    re.DOTALL,
)

# Ids run: fixed tokens, characters, then words of up to six letters. All fit in 31 bits.
_FIRST_CHARACTER = len(_FIXED)
_FIRST_WORD = _FIRST_CHARACTER + 2 * (sys.maxunicode + 1)
_CASES = (str.lower, str.capitalize, str.upper)
VOCABULARY_SIZE = _FIRST_WORD + 2 * len(_CASES) * sum(26**n for n in range(1, 7))


def split(text: str) -> list[str]:
    if len(text) > MAX_CHARACTERS:
        raise Refusal(413, f"The prompt has {len(text)} characters; the most is {MAX_CHARACTERS}.")
    return _TOKEN.findall(text)


@lru_cache(maxsize=8192)
def token_id(token: str) -> int:
    if token in _FIXED:
        return _FIXED.index(token)
    spaced = len(token) > 1 and token[0] == " "
    word = token[spaced:]
    if len(word) == 1:
        return _FIRST_CHARACTER + 2 * ord(word) + spaced
    number = 0
    for letter in word.lower():
        number = number * 26 + ord(letter) - ord("a") + 1
    case = [write(word) for write in _CASES].index(word)
    return _FIRST_WORD + 2 * (len(_CASES) * (number - 1) + case) + spaced


@lru_cache(maxsize=8192)
def token_text(id_: int) -> str:
    if not 0 <= id_ < VOCABULARY_SIZE:
        raise Refusal(400, f"Token id {id_} is out of vocabulary")
    if id_ < _FIRST_CHARACTER:
        return _FIXED[id_]
    if id_ < _FIRST_WORD:
        point, spaced = divmod(id_ - _FIRST_CHARACTER, 2)
        return " " * spaced + chr(point)
    rest, spaced = divmod(id_ - _FIRST_WORD, 2)
    number, case = divmod(rest, len(_CASES))
    word = ""
    while number >= 0:
        word = chr(ord("a") + number % 26) + word
        number = number // 26 - 1
    return " " * spaced + _CASES[case](word)


def token_ids(tokens: list[str]) -> list[int]:
    return list(map(token_id, tokens))


def utf8(text: str) -> bytes:
    """JSON can carry a lone surrogate, which strict UTF-8 cannot."""
    return text.encode("utf-8", "surrogatepass")
