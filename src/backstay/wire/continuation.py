"""The request that makes an engine go on from the text that a caller already has."""

from typing import Any

import msgspec
from msgspec import Raw

from backstay.wire.apis import CHAT, COMPLETIONS, Api
from backstay.wire.body import Body
from backstay.wire.lenient import dumps, loads

# Engines that take a last assistant message as the start of their answer.
CONTINUING_ENGINES = ("vllm", "sglang", "llamacpp")

_MOST_STOPS = 64
_LONGEST_STOP = 256
# A grammar starts again from its root, so it would nest or double what was sent. The others
# change what the output is made of.
_UNSAFE_FIELDS = (
    *("grammar", "json_schema", "structured_outputs", "regex", "ebnf", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("echo", "suffix", "use_beam_search", "prompt_embeds", "input_ids", "truncate_prompt_tokens"),
)
_decode_list = msgspec.json.Decoder(list[Raw]).decode


def option(body: Body, name: str) -> Any:
    return loads(body.fields[name]) if name in body.fields else None


def can_continue(api: Api, body: Body) -> bool:
    """Whether going on from its text is safe. Otherwise it can only be made again."""
    if body.prompts * body.choices > 1 or any(option(body, name) for name in _UNSAFE_FIELDS):
        return False
    if option(body, "response_format") not in (None, {"type": "text"}):
        return False
    if api is COMPLETIONS:
        return bytes(body.fields.get("prompt", b"")).startswith(b'"')
    if api is not CHAT or option(body, "tool_choice") not in (None, "auto", "none"):
        return False
    try:
        last = loads(_decode_list(body.fields["messages"])[-1])
    except ValueError:
        return False
    return last.get("role") != "assistant" and option(body, "add_generation_prompt") is not False


def stop_strings(body: Body) -> tuple[str, ...]:
    stop = option(body, "stop")
    stops = stop[:_MOST_STOPS] if isinstance(stop, list) else [stop]
    return tuple(each for each in stops if isinstance(each, str) and 0 < len(each) <= _LONGEST_STOP)


def continuation(
    api: Api, body: Body, engine: str | None, reasoning: str, text: str, tokens: int
) -> Body:
    """`tokens` of the answer have been sent. A chat's texts must end in no whitespace."""
    fields = dict(body.fields)
    if api is COMPLETIONS:
        fields["prompt"] = Raw(bytes(fields["prompt"])[:-1] + dumps(text)[1:])
    else:
        message = dumps(_message(engine, reasoning, text))
        fields["messages"] = Raw(b"%b,%b]" % (bytes(fields["messages"])[:-1], message))
        fields["continue_final_message"] = Raw(b"true")
        fields["add_generation_prompt"] = Raw(b"false")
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
