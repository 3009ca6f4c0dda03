"""What in a live answer is a reason to send a canary now. It is never more than a reason."""

from typing import Any

TAIL_CHARS = 512
_LONGEST_UNIT_CHARS = 64
_FEWEST_REPEATS = 8
_FEWEST_CHARS = 32


def ends_in_repetition(text: str) -> bool:
    """Whether it ends with one short piece many times over."""
    for unit in range(1, _LONGEST_UNIT_CHARS + 1):
        length = max(_FEWEST_CHARS, unit * _FEWEST_REPEATS)
        if length > len(text):
            break
        if text[-length:-unit] == text[unit - length :]:
            return True
    return False


def looks_broken(answer: Any) -> bool:
    """For a decoded answer or event, of any API. Only the end of its last part is looked at."""
    choice = _last(answer, "choices")
    logprobs = _field(choice, "logprobs")
    # The last alone, since the first token of an echoed prompt rightly has none.
    if _is_null(_field(_last(logprobs, "content"), "logprob", 0)):
        return True
    numbers = _field(logprobs, "token_logprobs")
    if isinstance(numbers, list) and numbers and _is_null(numbers[-1]):
        return True
    message = _field(choice, "message")
    texts = (
        *(_field(message, key) for key in ("content", "reasoning", "reasoning_content")),
        _field(choice, "text"),
        _field(_last(answer, "content"), "text"),
        _field(_last(_last(answer, "output"), "content"), "text"),
    )
    return any(isinstance(text, str) and ends_in_repetition(text) for text in texts)


def _is_null(logprob: Any) -> bool:
    return logprob is None or logprob != logprob  # NaN


def _field(value: Any, key: str, default: Any = None) -> Any:
    return value.get(key, default) if isinstance(value, dict) else default


def _last(value: Any, key: str) -> Any:
    parts = _field(value, key)
    return parts[-1] if isinstance(parts, list) and parts else None
