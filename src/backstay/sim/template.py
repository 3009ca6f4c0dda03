"""The chat template, and how each engine treats a last message from the assistant."""

import json
import zlib
from typing import NamedTuple

import msgspec

from backstay.sim.bodies import ChatBody, Message, Part
from backstay.sim.refusal import Refusal
from backstay.sim.tokenizer import PICTURE, THINK_END, THINK_START, TURN_END, TURN_START, utf8

ANSWER_START = f"{TURN_START}assistant\n"
PICTURE_TOKENS = 256
# What llama.cpp's /props reports. It matches `render` for messages of plain text.
JINJA = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


class Rendered(NamedTuple):
    text: str
    # The content that the answer goes on from, as the model sees it.
    prefix: str = ""


def render(body: ChatBody, engine: str) -> Rendered:
    if body.continue_final_message and body.add_generation_prompt and engine != "sglang":
        raise Refusal(
            400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True."
        )
    *earlier, last = body.messages
    text = ""
    if body.tools:
        tools = json.dumps(msgspec.to_builtins(body.tools), ensure_ascii=False)
        text = _turn(Message("system", f"You may call these tools:\n{tools}"))
    text += "".join(map(_turn, earlier))
    if last.role == "assistant":
        # llama.cpp continues without being asked.
        if body.continue_final_message or engine == "llamacpp":
            return _continue(text, last, engine)
        if engine == "sglang":
            last = Message("user", last.content)
    opens = body.add_generation_prompt or engine == "sglang"
    return Rendered(text + _turn(last) + (ANSWER_START if opens else ""))


def _continue(text: str, last: Message, engine: str) -> Rendered:
    prefix = _content(last).rstrip()
    # SGLang keeps nothing of the last message but its content.
    thought = None if engine == "sglang" else last.reasoning or last.reasoning_content
    closed_thought = f"{THINK_START}{thought}{THINK_END}" if thought else ""
    return Rendered(text + ANSWER_START + closed_thought + prefix, prefix)


def _turn(message: Message) -> str:
    calls = "".join(json.dumps(call.get("function")) for call in message.tool_calls or ())
    return f"{TURN_START}{message.role}\n{_content(message)}{calls}{TURN_END}\n"


def _content(message: Message) -> str:
    if isinstance(message.content, list):
        return "".join(map(_part, message.content))
    return message.content or ""


def _part(part: Part) -> str:
    if part.image_url is None:
        return part.text
    # Ten digits tell pictures apart, for the prefix cache and for the answer.
    digits = f"{zlib.crc32(utf8(str(part.image_url))):010}"
    return PICTURE + digits + PICTURE * (PICTURE_TOKENS - 1 - len(digits))
