"""/v1/messages and its count_tokens, which engines serve by turning them into a chat."""

import json
import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from backstay.sim.apis.shape import Json, Shape, anthropic_error, named_event
from backstay.sim.bodies import ChatBody, Function, Message, Part, ToolSpec, parse
from backstay.sim.choice import Choice, Delta
from backstay.sim.connection import Reply, json_reply
from backstay.sim.dialects.dialect import Dialect
from backstay.sim.engine import Engine
from backstay.sim.job import Job, chat_job
from backstay.sim.language import Kind
from backstay.sim.refusal import Refusal
from backstay.sim.template import render
from backstay.sim.tokenizer import split

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CONTENT: ("text_delta", "text"),
    Kind.ARGUMENTS: ("input_json_delta", "partial_json"),
}


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    source: Any = None
    name: str = ""
    input: Any = None
    content: "str | list[_Block] | None" = None


class _Turn(Struct):
    role: str
    content: str | list[_Block]


class _Tool(Struct):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""


class _Body(Struct, kw_only=True):
    messages: Annotated[list[_Turn], Meta(min_length=1)]
    model: str | None = None
    system: str | list[_Block] | None = None
    max_tokens: int | None = None
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    stop_sequences: Annotated[list[str], Meta(max_length=64)] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    cache_salt: str | None = None


def accept(engine: Engine, dialect: Dialect, raw: bytes) -> Shape:
    body = _as_chat(parse(raw, _Body))
    if body.max_tokens is None and dialect.name != "llamacpp":
        raise Refusal(400, "max_tokens: Field required", param="max_tokens")
    return _Message(chat_job(engine, dialect, body))


def count_tokens(engine: Engine, dialect: Dialect, raw: bytes) -> Reply:
    engine.tokenize_calls += 1
    text = render(_as_chat(parse(raw, _Body)), dialect.name).text
    return json_reply({"input_tokens": len(split(text))})


def _as_chat(body: _Body) -> ChatBody:
    turns = [_Turn("system", body.system)] if body.system else []
    chat = ChatBody(
        model=body.model,
        messages=[_as_message(turn) for turn in turns + body.messages],
        max_tokens=body.max_tokens,
        stream=body.stream,
        temperature=body.temperature,
        stop=body.stop_sequences,
        tools=[ToolSpec(Function(t.name, t.description, t.input_schema)) for t in body.tools or ()],
        cache_salt=body.cache_salt,
    )
    choice = body.tool_choice or _ToolChoice()
    if choice.type == "tool":
        chat.tool_choice = ToolSpec(Function(choice.name))
    else:
        chat.tool_choice = "required" if choice.type == "any" else choice.type
    return chat


def _as_message(turn: _Turn) -> Message:
    if isinstance(turn.content, str):
        return Message(turn.role, turn.content)
    role = "tool" if any(block.type == "tool_result" for block in turn.content) else turn.role
    calls = [
        {"function": {"name": block.name, "arguments": block.input}}
        for block in turn.content
        if block.type == "tool_use"
    ]
    parts = []
    for block in turn.content:
        inner = [_Block("text", block.content)] if isinstance(block.content, str) else block.content
        parts += [Part(one.type, one.text, one.source) for one in inner or [block]]
    thought = "".join(block.thinking for block in turn.content)
    return Message(role, parts, thought, tool_calls=calls)


class _Message(Shape):
    def __init__(self, job: Job) -> None:
        self.job = job
        self._choice = job.choices[0]
        self._id = f"msg_{secrets.token_hex(12)}"
        self._open: Kind | None = None
        self._index = -1

    def whole(self) -> Json:
        choice = self._choice
        texts = {kind: choice.text(kind) for kind in _DELTAS}
        blocks = [self._block(kind, text) for kind, text in texts.items() if text]
        return self._message(blocks) | self._stop()

    def opening(self) -> bytes:
        message: Json = self._message([]) | {"stop_reason": None, "stop_sequence": None}
        message["usage"]["output_tokens"] = 0
        return named_event("message_start", message=message)

    def event(self, choice: Choice, delta: Delta) -> bytes:
        if not delta.text:
            return b""
        events = b""
        if delta.kind is not self._open:
            events = self._close_block()
            self._open, self._index = delta.kind, self._index + 1
            block = self._block(delta.kind, "")
            events += named_event("content_block_start", index=self._index, content_block=block)
        name, key = _DELTAS[delta.kind]
        change = {"type": name, key: delta.text}
        return events + named_event("content_block_delta", index=self._index, delta=change)

    def closing(self) -> bytes:
        last = named_event("message_delta", delta=self._stop(), usage=self._usage())
        return self._close_block() + last + self.terminator()

    def terminator(self) -> bytes:
        return named_event("message_stop")

    def error(self, refusal: Refusal) -> bytes:
        return named_event("error", error=anthropic_error(self.job.dialect, refusal))

    def _close_block(self) -> bytes:
        return named_event("content_block_stop", index=self._index) if self._open else b""

    def _block(self, kind: Kind, text: str) -> Json:
        if kind is Kind.REASONING:
            return {"type": "thinking", "thinking": text, "signature": ""}
        if kind is Kind.CONTENT:
            return {"type": "text", "text": text}
        choice = self._choice
        try:
            arguments = json.loads(text)
        except ValueError:
            arguments = {}
        name = choice.writer.tool_name
        return {"type": "tool_use", "id": choice.call_id, "name": name, "input": arguments}

    def _message(self, blocks: list[Json]) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "content": blocks,
            "model": self.job.model,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        choice = self._choice
        reason = "stop_sequence" if choice.stop_string else None
        reason = reason or _STOP_REASONS.get(choice.finish_reason or "")
        return {"stop_reason": reason, "stop_sequence": choice.stop_string}

    def _usage(self) -> Json:
        """This API counts cached tokens apart from the rest of the input."""
        job = self.job
        return {
            "input_tokens": job.prompt_tokens - job.cached_tokens,
            "cache_read_input_tokens": job.cached_tokens,
            "output_tokens": job.completion_tokens,
        }
