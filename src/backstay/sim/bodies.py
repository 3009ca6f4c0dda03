"""The request bodies that the OpenAI-style routes share. Unknown fields are ignored."""

import json
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from backstay.sim.refusal import Refusal

T = TypeVar("T")
Prompts = str | list[str | int | list[int]]


class Part(Struct):
    type: str
    text: str = ""
    image_url: Any = None


class Message(Struct):
    role: str
    content: str | list[Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Function(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ToolSpec(Struct):
    function: Function


class SchemaSpec(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaSpec | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    ignore_eos: bool = False
    temperature: Annotated[float, Meta(ge=0)] | None = None
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stop: str | Annotated[list[str], Meta(max_length=64)] | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = None
    cache_prompt: bool = True


class ChatBody(Sampling, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: list[ToolSpec] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolSpec | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionBody(Sampling, kw_only=True):
    prompt: Prompts
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None


class DetokenizeBody(Struct):
    tokens: tuple[int, ...] = ()


def parse(body: bytes, shape: type[T]) -> T:
    try:
        try:
            return msgspec.json.decode(body, type=shape)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError):
            # Engines written in Python take NaN and lone surrogates, and msgspec does not.
            return msgspec.convert(json.loads(body), shape)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise Refusal(400, f"Invalid request: {error}") from None
