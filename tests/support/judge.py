"""Reads a streamed chat as a caller would, and says whether the simulated model could have said it.

Each simulated token depends on all the text before it, so a lost or repeated character shows.
"""

import json
from dataclasses import dataclass, field

import msgspec

from backstay.sim.bodies import ChatBody
from backstay.sim.language import Kind, Style, Writer
from backstay.sim.template import render
from backstay.sim.tokenizer import THINK_END, THINK_START, split
from tests.support.gateway import chat_body

SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("port", "ship", "cargo", "crew", "note")},
    "required": ["port", "ship", "cargo", "crew", "note"],
}
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}
KINDS = {
    "text": PLAIN,
    "tool call": PLAIN
    | {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]},
    "JSON": PLAIN
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    "reasoning": {},
}


def request(kind, text="Hello", **fields):
    return chat_body(text, **{"stream": True, **KINDS[kind], **fields})


@dataclass
class Heard:
    text: str = ""
    reasoning: str = ""
    arguments: str = ""
    roles: int = 0
    ids: set = field(default_factory=set)
    finishes: list = field(default_factory=list)
    usage: dict | None = None
    error: str = ""


def hear(stream):
    heard = Heard()
    for line in stream.split("\n"):
        if not line.startswith("data: {"):
            continue
        chunk = json.loads(line[6:])
        if "error" in chunk:
            heard.error = chunk["error"]["message"]
            continue
        heard.ids.add(chunk["id"])
        heard.usage = chunk.get("usage") or heard.usage
        for choice in chunk["choices"]:
            delta = choice.get("delta", {})
            heard.text += delta.get("content") or choice.get("text") or ""
            heard.reasoning += delta.get("reasoning") or delta.get("reasoning_content") or ""
            heard.roles += bool(delta.get("role"))
            for call in delta.get("tool_calls") or ():
                heard.arguments += call["function"].get("arguments") or ""
            heard.finishes += filter(None, [choice.get("finish_reason")])
    return heard


def _style(settings, thinks):
    return Style(
        weights=f"{settings.model}/",
        answer_tokens=settings.answer_tokens,
        reasoning_tokens=settings.reasoning_tokens * thinks,
        top_logprobs=4,
    )


def _prompt(body, settings):
    return render(msgspec.convert(body, ChatBody), settings.engine).text


def is_whole(kind, body, heard, settings):
    if heard.error or (heard.roles, len(heard.ids), len(heard.finishes)) != (1, 1, 1):
        return False
    if kind in ("tool call", "JSON"):
        try:
            made = json.loads(heard.arguments if kind == "tool call" else heard.text)
        except ValueError:
            return False
        if list(made) != SCHEMA["required"] or not all(type(v) is str for v in made.values()):
            return False
        if kind == "JSON":
            return True
    thinks = kind == "reasoning"
    style, said = _style(settings, thinks), _prompt(body, settings)
    thought = [THINK_START, *split(heard.reasoning), THINK_END] if thinks else []
    for text in (*thought, *split(heard.text)):
        token = Writer(said, style).next()
        if text != token.text and text not in dict(token.top):
            return False
        said += text
    return kind == "tool call" or Writer(said, style).next().kind is Kind.END
