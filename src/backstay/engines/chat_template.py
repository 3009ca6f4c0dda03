"""Render a chat request to the prompt that an engine would build from the model's template."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from backstay.engines.replies import parse

_TEXT_KEYS = ("text", "refusal", "thinking")
# Put after a message that is to be continued, to find where the template's closing words begin.
_SEAM = "BACKSTAYSEAM"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which would change the tokens."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _tojson
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Raises TemplateError if `source` is not valid Jinja."""
        self._template = _SANDBOX.from_string(source)
        self._special_tokens = special_tokens
        self._takes_parts = _loops_over_content(_SANDBOX.parse(source))
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(self, fields: Mapping[str, Any]) -> str:
        """Raises whatever the template, or a request of the wrong shape, makes it raise."""
        messages = [_message(message) for message in fields["messages"]]
        if not self._knows_developer:
            messages = _developer_as_system(messages)
        continuing = bool(fields.get("continue_final_message"))
        if continuing:
            messages[-1]["content"][-1] += f"{_SEAM} "
        prompt = self._template.render(
            _variables(fields, self._special_tokens),
            messages=[self._with_content(message) for message in messages],
            add_generation_prompt=fields.get("add_generation_prompt", not continuing),
        )
        if not continuing:
            return prompt
        seam = prompt.rindex(_SEAM)
        # A template that trimmed the space after the mark would have trimmed the message's own.
        return prompt[:seam] if prompt.startswith(f"{_SEAM} ", seam) else prompt[:seam].rstrip()

    def _with_content(self, message: dict[str, Any]) -> dict[str, Any]:
        texts = message["content"]
        if self._takes_parts and message["role"] != "tool":
            return message | {"content": [{"type": "text", "text": text} for text in texts]}
        return message | {"content": "\n".join(texts)}


def _loops_over_content(template: nodes.Template) -> bool:
    """Such a template, given a string, may walk its letters and print none of them."""
    for loop in template.find_all(nodes.For):
        match _unfiltered(loop.iter):
            case (
                nodes.Name(name="content")
                | nodes.Getattr(attr="content")
                | nodes.Getitem(arg=nodes.Const(value="content"))
            ):
                return True
    return False


def _unfiltered(node: nodes.Node | None) -> nodes.Node | None:
    while isinstance(node, nodes.Filter):
        node = node.node
    return node


def _variables(fields: Mapping[str, Any], special_tokens: Mapping[str, str]) -> dict[str, Any]:
    variables: dict[str, Any] = {"tools": None, "documents": None, **special_tokens}
    variables.update(fields.get("chat_template_kwargs") or {})
    if fields.get("tools"):
        variables["tools"] = [_tool(tool) for tool in fields["tools"]]
    if fields.get("documents") is not None:
        variables["documents"] = fields["documents"]
    if (effort := fields.get("reasoning_effort")) is not None:
        variables["reasoning_effort"] = effort
        variables.setdefault("enable_thinking", effort != "none")
    return variables


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """With vLLM's nulls for what is left out. Unknown keys stay, in case an engine prints them."""
    function = {"name": None, "description": None, "parameters": None, **tool["function"]}
    return {"type": "function", **tool, "function": function}


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """A copy whose content is a list of texts, and whose tool calls have parsed arguments."""
    message = {key: value for key, value in given.items() if value is not None}
    message["content"] = _texts(given.get("content"))
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = reasoning
    return message


def _texts(content: Any) -> list[str]:
    if not isinstance(content, list):
        return [] if content is None else [content]
    return [text for part in content if (text := _text(part)) is not None]


def _text(part: Any) -> Any:
    """None for a picture, sound or file."""
    if isinstance(part, str):
        return part
    return next((part[key] for key in _TEXT_KEYS if part.get(key) is not None), None)


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        parsed = parse(arguments.encode(errors="replace"))
        # Text that is not JSON stays, so that it is counted in case the engine prints it.
        arguments = arguments if parsed is None else parsed
    return call | {"function": call["function"] | {"arguments": arguments}}


def _developer_as_system(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A template that lacks the role might skip it. vLLM makes one leading system message."""
    if not any(message["role"] == "developer" for message in messages):
        return messages
    roles = ("system", "developer")
    said = ["\n".join(m["content"]) for m in messages if m["role"] in roles]
    system = {"role": "system", "content": ["\n\n".join(filter(None, said))]}
    return [system, *(m for m in messages if m["role"] not in roles)]
