"""/v1/responses, without stored state, which engines serve by turning it into a chat."""

import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from backstay.sim.apis.shape import Json, Shape, named_event
from backstay.sim.bodies import (
    ChatBody,
    Function,
    Message,
    Part,
    ResponseFormat,
    SchemaSpec,
    ToolSpec,
    parse,
)
from backstay.sim.choice import Choice, Delta
from backstay.sim.dialects.dialect import Dialect
from backstay.sim.engine import Engine
from backstay.sim.job import Job, chat_job
from backstay.sim.language import Kind
from backstay.sim.refusal import Refusal

_STATUSES = {
    "stop": "completed",
    "tool_calls": "completed",
    "length": "incomplete",
    "abort": "cancelled",
}
# For each kind of output item: the stem of its events, and the prefix of its id.
_ITEMS = {
    Kind.REASONING: ("response.reasoning_text", "rs"),
    Kind.CONTENT: ("response.output_text", "msg"),
    Kind.ARGUMENTS: ("response.function_call_arguments", "fc"),
}


class _Item(Struct):
    type: str = "message"
    role: str = "user"
    content: str | list[Part] | None = None
    status: str | None = None
    name: str = ""
    arguments: str = ""
    output: str | list[Part] | None = None


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None


class _Text(Struct):
    format: _Format | None = None


class _Body(Struct, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1)]
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None
    text: _Text | None = None
    previous_response_id: str | None = None
    cache_salt: str | None = None


def accept(engine: Engine, dialect: Dialect, raw: bytes) -> Shape:
    body = parse(raw, _Body)
    if body.previous_response_id:
        status = 400 if dialect.name == "llamacpp" else 404
        raise Refusal(status, "No response is stored.", param="previous_response_id")
    items = [_Item(content=body.input)] if isinstance(body.input, str) else body.input
    system = [Message("system", body.instructions)] if body.instructions else []
    wanted = (body.text and body.text.format) or _Format()
    choice = body.tool_choice
    chat = ChatBody(
        model=body.model,
        messages=system + _as_messages(items),
        max_tokens=body.max_output_tokens,
        stream=body.stream,
        temperature=body.temperature,
        tools=[_as_spec(tool) for tool in body.tools or () if tool.type == "function"],
        tool_choice=_as_spec(choice) if isinstance(choice, _Tool) else choice,
        response_format=ResponseFormat(wanted.type, SchemaSpec(wanted.schema)),
        cache_salt=body.cache_salt,
    )
    if dialect.name == "vllm" and items[-1].status in ("in_progress", "incomplete"):
        chat.continue_final_message, chat.add_generation_prompt = True, False
    return _Response(chat_job(engine, dialect, chat))


def _as_spec(tool: _Tool) -> ToolSpec:
    return ToolSpec(Function(tool.name, tool.description, tool.parameters))


def _as_messages(items: list[_Item]) -> list[Message]:
    """Reasoning belongs to the assistant's message that follows it."""
    messages: list[Message] = []
    for before, item in zip([None, *items], items, strict=False):
        message = _as_message(item)
        if before and before.type == "reasoning" and message.role == "assistant":
            parts = messages.pop().content
            message.reasoning = "".join(p.text for p in parts) if isinstance(parts, list) else parts
        messages.append(message)
    return messages


def _as_message(item: _Item) -> Message:
    if item.type == "function_call":
        call = {"function": {"name": item.name, "arguments": item.arguments}}
        return Message("assistant", tool_calls=[call])
    if item.type == "function_call_output":
        return Message("tool", item.output)
    return Message("assistant" if item.type == "reasoning" else item.role, item.content)


class _Response(Shape):
    def __init__(self, job: Job) -> None:
        self.job = job
        self._choice = job.choices[0]
        self._id = secrets.token_hex(12)
        self._open: Kind | None = None
        self._index = -1
        self._events = 0

    def whole(self) -> Json:
        job, choice = self.job, self._choice
        status = _STATUSES.get(choice.finish_reason or "", "in_progress")
        if status == "incomplete" and job.dialect.name == "llamacpp":
            # It does not say that the limit cut the answer off.
            status = "completed"
        thought = sum(token.kind is Kind.REASONING for token in choice.tokens)
        return self._response() | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(kind, text) for kind in _ITEMS if (text := choice.text(kind))],
            "usage": {
                "input_tokens": job.prompt_tokens,
                "input_tokens_details": {"cached_tokens": job.cached_tokens},
                "output_tokens": job.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": thought},
                "total_tokens": job.prompt_tokens + job.completion_tokens,
            },
        }

    def opening(self) -> bytes:
        names = ("response.created", "response.in_progress")
        return b"".join(self._event(name, response=self._response()) for name in names)

    def event(self, choice: Choice, delta: Delta) -> bytes:
        if not delta.text:
            return b""
        events = b""
        if delta.kind is not self._open:
            events = self._close_item() + self._open_item(delta.kind)
        return events + self._item_event(delta.kind, "delta", delta=delta.text)

    def closing(self) -> bytes:
        # Elsewhere only the status inside tells a cut-off response from a whole one.
        says_so = self.job.dialect.name == "sglang" and self._choice.finish_reason == "length"
        name = "response.incomplete" if says_so else "response.completed"
        return self._close_item() + self._event(name, response=self.whole())

    def _open_item(self, kind: Kind) -> bytes:
        self._open, self._index = kind, self._index + 1
        item = self._item(kind, "")
        events = self._event("response.output_item.added", output_index=self._index, item=item)
        if kind is Kind.CONTENT:
            part = _output_text("")
            events += self._event("response.content_part.added", **self._place(kind), part=part)
        return events

    def _close_item(self) -> bytes:
        if (kind := self._open) is None:
            return b""
        text = self._choice.text(kind)
        if kind is Kind.ARGUMENTS:
            name = self._choice.writer.tool_name
            events = self._item_event(kind, "done", arguments=text, name=name)
        else:
            events = self._item_event(kind, "done", text=text)
        if kind is Kind.CONTENT:
            part = _output_text(text)
            events += self._event("response.content_part.done", **self._place(kind), part=part)
        item = self._item(kind, text)
        return events + self._event(
            "response.output_item.done", output_index=self._index, item=item
        )

    def _item_event(self, kind: Kind, stage: str, **fields: object) -> bytes:
        if kind is Kind.CONTENT:
            fields["logprobs"] = []
        return self._event(f"{_ITEMS[kind][0]}.{stage}", **self._place(kind), **fields)

    def _place(self, kind: Kind) -> Json:
        place = {"item_id": self._item_id(kind), "output_index": self._index}
        return place if kind is Kind.ARGUMENTS else place | {"content_index": 0}

    def _event(self, event: str, /, **fields: object) -> bytes:
        self._events += 1
        return named_event(event, sequence_number=self._events - 1, **fields)

    def _item_id(self, kind: Kind) -> str:
        return f"{_ITEMS[kind][1]}_{self._id}"

    def _item(self, kind: Kind, text: str) -> Json:
        item: Json = {"id": self._item_id(kind), "status": "completed" if text else "in_progress"}
        if kind is Kind.REASONING:
            content = [{"type": "reasoning_text", "text": text}] if text else []
            return item | {"type": "reasoning", "summary": [], "content": content}
        if kind is Kind.CONTENT:
            parts = [_output_text(text)] if text else []
            return item | {"type": "message", "role": "assistant", "content": parts}
        call = {"call_id": self._choice.call_id, "name": self._choice.writer.tool_name}
        return item | {"type": "function_call", **call, "arguments": text}

    def _response(self) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(self.job.received_at),
            "model": self.job.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": None,
        }


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}
