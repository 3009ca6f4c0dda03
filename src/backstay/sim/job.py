"""From a request's body to the choices that will answer it."""

import math
import random
import time
from dataclasses import dataclass, field, replace
from typing import Any

from backstay.sim.bodies import ChatBody, CompletionBody, Prompts, Sampling, ToolSpec
from backstay.sim.choice import Choice
from backstay.sim.dialects.dialect import Dialect
from backstay.sim.engine import Engine
from backstay.sim.instances import make_instance
from backstay.sim.language import Style, Tool, Writer
from backstay.sim.refusal import Refusal
from backstay.sim.scheduler import Sequence
from backstay.sim.template import render
from backstay.sim.tokenizer import split, token_text

_MAX_CHOICES = 2048
_MAX_JOB_TOKENS = 16_000_000
_ANY_OBJECT = {"properties": {"answer": {"type": "string"}, "score": {"type": "integer"}}}


@dataclass(kw_only=True)
class Job:
    dialect: Dialect
    body: Sampling
    model: str
    choices: list[Choice]
    prefix: str = ""
    received_at: float = field(default_factory=time.time)
    first_token_at: float | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(choice.prompt_tokens for choice in self.choices[:: self.body.n or 1])

    @property
    def cached_tokens(self) -> int:
        firsts = self.choices[:: self.body.n or 1]
        return sum(choice.sequence.cached_tokens or 0 for choice in firsts)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)


def chat_job(engine: Engine, dialect: Dialect, body: ChatBody) -> Job:
    rendered = render(body, dialect.name)
    thinks = (body.chat_template_kwargs or {}).get("enable_thinking", True)
    style = replace(
        _style(engine, body, thinks=bool(thinks)),
        top_logprobs=body.top_logprobs or 0,
        tools=_tools_to_call(body),
        must_call=body.tool_choice not in (None, "auto"),
    )
    job = _job(engine, dialect, body, [split(rendered.text)], style, raw=False)
    job.prefix = rendered.prefix
    return job


def completion_job(engine: Engine, dialect: Dialect, body: CompletionBody) -> Job:
    if body.max_tokens is None and dialect.name != "llamacpp":
        body.max_tokens = 16
    style = replace(_style(engine, body), top_logprobs=body.logprobs or 0)
    return _job(engine, dialect, body, tokenize_prompts(body.prompt), style, raw=True)


def prefill_job(
    engine: Engine, dialect: Dialect, model: str | None, prompts: list[list[str]]
) -> Job:
    """Work that ends with its prefill, as embedding and ranking do."""
    body = Sampling(model=model, max_tokens=1, temperature=0)
    return _job(engine, dialect, body, prompts, _style(engine, body), raw=True)


def tokenize_prompts(prompts: Prompts) -> list[list[str]]:
    """Text, token ids, or a list of either."""
    if isinstance(prompts, str):
        return [split(prompts)]
    ids = [item for item in prompts if isinstance(item, int)]
    if ids and len(ids) < len(prompts):
        raise Refusal(400, "A prompt is text or token ids, not a mix.", param="prompt")
    batch = [ids] if ids else [item for item in prompts if not isinstance(item, int)]
    check_size(len(batch), 0)
    return [split(one) if isinstance(one, str) else list(map(token_text, one)) for one in batch]


def check_size(choices: int, tokens: int) -> None:
    if choices > _MAX_CHOICES or tokens > _MAX_JOB_TOKENS:
        raise Refusal(
            400, f"A request holds at most {_MAX_CHOICES} choices and {_MAX_JOB_TOKENS} tokens."
        )


def _style(engine: Engine, body: Sampling, *, thinks: bool = True) -> Style:
    schema = None
    if (wanted := body.response_format) and wanted.type != "text":
        schema = _checked((wanted.json_schema and wanted.json_schema.schema) or _ANY_OBJECT)
    return Style(
        answer_tokens=engine.settings.answer_tokens,
        reasoning_tokens=engine.settings.reasoning_tokens if thinks else 0,
        temperature=1 if body.temperature is None else body.temperature,
        min_tokens=math.inf if body.ignore_eos else body.min_tokens,
        schema=schema,
    )


def _checked(schema: dict[str, Any]) -> dict[str, Any]:
    """Engines refuse a bad schema before they answer, so try it once now."""
    make_instance(schema, random.Random(0))
    return schema


def _tools_to_call(body: ChatBody) -> tuple[Tool, ...]:
    """Left to itself, the model calls a tool unless it has just been given a tool's result."""
    choice, functions = body.tool_choice or "auto", [t.function for t in body.tools or ()]
    if isinstance(choice, ToolSpec):
        functions = [f for f in functions if f.name == choice.function.name]
    roles = [message.role for message in body.messages if message.role != "assistant"]
    if choice == "none" or (choice == "auto" and roles[-1:] == ["tool"]):
        return ()
    if choice != "auto" and not functions:
        raise Refusal(400, "`tool_choice` names no tool in `tools`.", param="tool_choice")
    return tuple(Tool(f.name, _checked(f.parameters or {"type": "object"})) for f in functions)


def _asked_tokens(dialect: Dialect, body: Sampling) -> int | None:
    limits = [body.max_completion_tokens, body.max_tokens]
    if dialect.name == "llamacpp":
        asked = next((n for n in (body.n_predict, *limits) if n is not None), -1)
        return None if asked < 0 else max(asked, 1)
    limit = next((n for n in limits if n is not None), None)
    if limit is not None and limit < 1:
        raise Refusal(400, f"max_tokens must be at least 1, got {limit}.", param="max_tokens")
    return limit


def _job(
    engine: Engine,
    dialect: Dialect,
    body: Sampling,
    prompts: list[list[str]],
    style: Style,
    *,
    raw: bool,
) -> Job:
    settings, copies = engine.settings, body.n or 1
    if not prompts or not all(prompts):
        raise Refusal(400, "The prompt cannot be empty.", param="prompt")
    check_size(len(prompts) * copies, sum(map(len, prompts)) * copies)
    model, adapter = dialect.find_model(engine, body.model or settings.model)
    style = replace(style, weights=f"{settings.model}/{adapter}")
    asked = _asked_tokens(dialect, body)
    if dialect.name == "llamacpp":
        salt: object = None if body.cache_prompt else random.random()
    else:
        salt = body.cache_salt
    stops = tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or ()))
    choices: list[Choice] = []
    for prompt in prompts:
        dialect.check_length(len(prompt), asked, settings.context_tokens)
        room = settings.context_tokens - len(prompt)
        for copy in range(copies):
            choices.append(
                Choice(
                    len(choices),
                    Sequence(list(prompt), salt=(adapter, salt)),
                    Writer("".join(prompt), style, None if body.seed is None else body.seed + copy),
                    max_tokens=min(asked or room, room),
                    stops=stops,
                    raw=raw,
                )
            )
    return Job(dialect=dialect, body=body, model=model, choices=choices)
