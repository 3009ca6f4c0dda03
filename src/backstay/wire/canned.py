"""A fixed text as a whole answer, in each API's own shape, streamed or plain."""

import time
from typing import Any

from backstay.wire import sse
from backstay.wire.apis import CHAT, Api
from backstay.wire.body import Body
from backstay.wire.continuation import GRAMMAR_FIELDS, option
from backstay.wire.lenient import dumps

MODEL = "backstay-fallback"
_MOST_CHOICES = 16

Json = dict[str, Any]


def can_answer(body: Body) -> bool:
    """A program that demands JSON or a tool call is better served by an error than by prose."""
    formats = [option(body, "response_format"), option(body, "output_format")]
    for name in ("text", "output_config"):
        formats.append(own.get("format") if isinstance(own := option(body, name), dict) else None)
    tool_choice = option(body, "tool_choice")
    if isinstance(tool_choice, dict):
        tool_choice = tool_choice.get("type")
    return (
        body.prompts * body.choices <= _MOST_CHOICES
        and all(each in (None, {"type": "text"}) for each in formats)
        and tool_choice in (None, "auto", "none")
        and option(body, "function_call") in (None, "auto", "none")
        and not any(option(body, name) for name in GRAMMAR_FIELDS)
    )


def answer(api: Api, body: Body, request_id: str, text: str) -> bytes:
    if api.shape == "openai":
        return _completion(api, body, request_id, text)
    whole, events = (_message if api.shape == "anthropic" else _response)(request_id, text)
    if not body.stream:
        return dumps(whole)
    return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), dumps(e)) for e in events)


def _completion(api: Api, body: Body, request_id: str, text: str) -> bytes:
    kind, said = "text_completion", dict[str, Any](text=text)
    if api is CHAT:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        said = {"delta" if body.stream else "message": {"role": "assistant", "content": text}}
    frame = {"id": request_id, "object": kind, "created": int(time.time()), "model": MODEL}
    indices = range(body.prompts * body.choices)
    choices = [{"index": index, **said, "finish_reason": "stop"} for index in indices]
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    if not body.stream:
        return dumps(frame | {"choices": choices, "usage": usage})
    chunks = [frame | {"choices": choices}]
    if isinstance(asked := option(body, "stream_options"), dict) and asked.get("include_usage"):
        chunks.append(frame | {"choices": [], "usage": usage})
    return b"".join(b"data: %b\n\n" % dumps(chunk) for chunk in chunks) + sse.DONE


def _message(request_id: str, text: str) -> tuple[Json, list[Json]]:
    usage = {"input_tokens": 0, "output_tokens": 0}
    end = {"stop_reason": "end_turn", "stop_sequence": None}
    frame = {"id": request_id, "type": "message", "role": "assistant", "model": MODEL}
    opening = frame | dict.fromkeys(end) | {"content": [], "usage": usage}
    return opening | end | {"content": [{"type": "text", "text": text}]}, [
        {"type": "message_start", "message": opening},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, "usage": usage},
        {"type": "message_stop"},
    ]


def _response(request_id: str, text: str) -> tuple[Json, list[Json]]:
    part: Json = {"type": "output_text", "text": text, "annotations": []}
    item: Json = {"id": f"msg_{request_id}", "type": "message", "role": "assistant"}
    item |= {"status": "completed", "content": [part]}
    usage: Json = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
    usage["input_tokens_details"] = {"cached_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    whole: Json = {"id": request_id, "object": "response", "created_at": int(time.time())}
    whole |= {"model": MODEL, "status": "completed", "output": [item], "usage": usage}
    whole |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    begun, at = {"status": "in_progress"}, {"output_index": 0}
    within = at | {"item_id": item["id"], "content_index": 0}
    events: list[tuple[str, Json]] = [
        ("created", {"response": whole | begun | {"output": [], "usage": None}}),
        ("output_item.added", at | {"item": item | begun | {"content": []}}),
        ("content_part.added", within | {"part": part | {"text": ""}}),
        ("output_text.delta", within | {"delta": text, "logprobs": []}),
        ("output_text.done", within | {"text": text, "logprobs": []}),
        ("content_part.done", within | {"part": part}),
        ("output_item.done", at | {"item": item}),
        ("completed", {"response": whole}),
    ]
    return whole, [
        {"type": f"response.{kind}", "sequence_number": number, **fields}
        for number, (kind, fields) in enumerate(events)
    ]
