"""The request that makes an engine go on from the text that a caller already has."""

from typing import Any

import msgspec
from msgspec import Raw

from backstay.wire.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Api
from backstay.wire.body import Body
from backstay.wire.lenient import dumps, loads

# Engines that take a last assistant message as the start of their answer, and token ids as a
# prompt. On the other two APIs, those left out would take it as a finished turn and answer anew.
CONTINUING_ENGINES = ("vllm", "sglang", "llamacpp")
_CONTINUING_BY_PATH = {MESSAGES.path: ("llamacpp",), RESPONSES.path: ("vllm", "llamacpp")}

_MOST_STOPS = 64
_LONGEST_STOP = 256
GRAMMAR_FIELDS = (
    *("grammar", "json_schema", "structured_outputs", "regex", "ebnf", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
# A grammar starts again from its root, so it would nest or double what was sent. The others
# change what the output is made of.
_UNSAFE_FIELDS = (
    *GRAMMAR_FIELDS,
    "output_format",
    *("echo", "suffix", "use_beam_search", "prompt_embeds", "input_ids", "truncate_prompt_tokens"),
)
_decode_ids = msgspec.json.Decoder(list[int]).decode
_decode_list = msgspec.json.Decoder(list[Raw]).decode


def option(body: Body, name: str) -> Any:
    return loads(body.fields[name]) if name in body.fields else None


def can_continue(api: Api, body: Body) -> bool:
    """Whether every one of `CONTINUING_ENGINES` is sure to go on from its text."""
    return api.shape == "openai" and may_continue(api, body) and not _ids_run_ahead(body)


def may_continue(api: Api, body: Body) -> bool:
    """Whether going on is safe, on `continuing_engines`. Otherwise it can only be made again."""
    if body.prompts * body.choices > 1 or any(option(body, name) for name in _UNSAFE_FIELDS):
        return False
    if option(body, "response_format") not in (None, {"type": "text"}):
        return False
    if api is CHAT and _ids_run_ahead(body):
        return False
    if api is COMPLETIONS:
        return _has_text_prompt(body) or prompt_ids(body) is not None
    choice = option(body, "tool_choice")
    choice = choice.get("type", "") if isinstance(choice, dict) else choice
    if choice not in (None, "auto", "none") or _has_format(body):
        return False
    conversation = body.fields["input" if api is RESPONSES else "messages"]
    if bytes(conversation).startswith(b'"'):
        return True
    try:
        last = loads(_decode_list(conversation)[-1])
    except (ValueError, IndexError):
        return False
    if not isinstance(last, dict) or last.get("type") in ("reasoning", "function_call"):
        return False
    return last.get("role") != "assistant" and option(body, "add_generation_prompt") is not False


def continuing_engines(api: Api, body: Body) -> tuple[str, ...] | None:
    """None if any engine will do."""
    if api is COMPLETIONS and _has_text_prompt(body):
        return None
    return _CONTINUING_BY_PATH.get(api.path, CONTINUING_ENGINES)


def prompt_ids(body: Body) -> list[int] | None:
    """A completion's prompt, if it is one list of token ids."""
    try:
        return _decode_ids(body.fields.get("prompt", b"")) or None
    except ValueError:
        return None


def stop_strings(body: Body) -> tuple[str, ...]:
    stop = option(body, "stop_sequences") or option(body, "stop")
    stops = stop[:_MOST_STOPS] if isinstance(stop, list) else [stop]
    return tuple(each for each in stops if isinstance(each, str) and 0 < len(each) <= _LONGEST_STOP)


def continuation(
    api: Api, body: Body, engine: str | None, reasoning: str, text: str, tokens: int
) -> Body:
    """`tokens` of the answer have been sent. A chat's texts must end in no whitespace."""
    fields = dict(body.fields)
    if api is COMPLETIONS:
        fields["prompt"] = Raw(bytes(fields["prompt"])[:-1] + dumps(text)[1:])
    elif api is CHAT:
        fields["messages"] = _with(fields["messages"], _message(engine, reasoning, text))
        fields["continue_final_message"] = Raw(b"true")
        fields["add_generation_prompt"] = Raw(b"false")
    elif api is MESSAGES:
        fields["messages"] = _with(fields["messages"], _turn(reasoning, text))
    else:
        if bytes(fields["input"]).startswith(b'"'):
            fields["input"] = Raw(b'[{"role":"user","content":%b}]' % bytes(fields["input"]))
        fields["input"] = _with(fields["input"], *_items(reasoning, text))
    return _shortened(api, body, fields, tokens)


def continuation_by_ids(body: Body, prompt: list[int], tokens: int) -> Body:
    """`prompt` ends in the `tokens` that have been sent."""
    return _shortened(COMPLETIONS, body, body.fields | {"prompt": Raw(dumps(prompt))}, tokens)


def _ids_run_ahead(body: Body) -> bool:
    """vLLM holds back the text that may be a stop string, but not its ids."""
    return bool(option(body, "return_token_ids") and option(body, "stop"))


def _has_text_prompt(body: Body) -> bool:
    return bytes(body.fields.get("prompt", b"")).startswith(b'"')


def _has_format(body: Body) -> bool:
    """Where the Responses and Messages APIs keep a schema."""
    holders = [option(body, name) for name in ("text", "output_config")]
    formats = [holder.get("format") for holder in holders if isinstance(holder, dict)]
    return any(each not in (None, {"type": "text"}) for each in formats)


def _with(conversation: Raw, *more: object) -> Raw:
    return Raw(b"%b,%b" % (bytes(conversation)[:-1], dumps(more)[1:]))


def _shortened(api: Api, body: Body, fields: dict[str, Raw], tokens: int) -> Body:
    for name in (*api.output_fields, "min_tokens"):
        if isinstance(asked := option(body, name), int | float) and 0 < asked < 2**62:
            fields[name] = Raw(b"%d" % max(name != "min_tokens", asked - tokens))
    return msgspec.structs.replace(body, source=fields)


def _message(engine: str | None, reasoning: str, text: str) -> dict[str, str]:
    message = {"role": "assistant", "content": text}
    if not reasoning:
        return message
    if text and engine != "sglang":  # which keeps nothing of the message but its content
        return message | {"reasoning": reasoning, "reasoning_content": reasoning}
    return message | {"content": f"<think>{reasoning}{'</think>' if text else ''}{text}"}


def _turn(reasoning: str, text: str) -> dict[str, object]:
    thought = [{"type": "thinking", "thinking": reasoning, "signature": ""}]
    said = [{"type": "text", "text": text or f"<think>{reasoning}"}]
    return {"role": "assistant", "content": thought + said if reasoning and text else said}


def _items(reasoning: str, text: str) -> list[dict[str, object]]:
    """vLLM goes on from a last item that is in progress."""
    part = {"type": "output_text", "text": text or f"<think>{reasoning}", "annotations": []}
    said: dict[str, object] = {"type": "message", "id": "msg_0", "role": "assistant"}
    said |= {"status": "in_progress", "content": [part]}
    thought: dict[str, object] = {"type": "reasoning", "id": "rs_0", "summary": []}
    thought["content"] = [{"type": "reasoning_text", "text": reasoning}]
    return [thought, said] if reasoning and text else [said]
