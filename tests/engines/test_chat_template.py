import copy
import re

import pytest
from jinja2 import TemplateError
from jinja2.exceptions import SecurityError

from backstay.engines.chat_template import ChatTemplate

TURNS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PARTS = [
    {"type": "text", "text": "a"},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    {"type": "text", "text": "b"},
]


def render(source, *turns, **fields):
    fields.setdefault("messages", [{"role": role, "content": content} for role, content in turns])
    return ChatTemplate(source, {"bos_token": "<s>"}).render(fields)


def test_the_assistants_turn_is_opened_unless_the_request_says_not_to():
    assert render(TURNS, ("user", "Hi")) == "<user>Hi</><assistant>"
    assert render(TURNS, ("user", "Hi"), add_generation_prompt=False) == "<user>Hi</>"


def test_text_parts_are_joined_and_media_is_left_out():
    assert (
        render(
            "{{ messages[0].content }}|{{ messages[1].content }}",
            ("user", PARTS),
            ("assistant", None),
        )
        == "a\nb|"
    )


@pytest.mark.parametrize("content", ["ab", PARTS])
@pytest.mark.parametrize("path", ["m.content", "m['content'] | list"])
def test_a_template_that_walks_parts_is_given_parts(path, content):
    source = "{% for m in messages %}{% for p in PATH %}{{ p.text }}{% endfor %}{% endfor %}"
    assert render(source.replace("PATH", path), ("user", content)) == "ab"


def test_json_keeps_its_order_and_its_characters():
    tool = {"type": "function", "function": {"name": "<城>", "parameters": {"b": 1, "a": 2}}}
    assert render("{{ tools[0].function | tojson }}", tools=[tool]) == (
        '{"name": "<城>", "description": null, "parameters": {"b": 1, "a": 2}}'
    )
    assert render("{{ [1] | tojson(indent=1) }}{{ tools is none }}") == "[\n 1\n]True"


@pytest.mark.parametrize(
    ("arguments", "printed"), [('{"a":1}', '{"a": 1}'), ("", "{}"), ("{oops", '"{oops"')]
)
def test_a_tool_calls_arguments_are_parsed_without_changing_the_request(arguments, printed):
    messages = [{"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}]
    before = copy.deepcopy(messages)
    source = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    assert render(source, messages=messages) == printed
    assert messages == before


def test_variables_documents_and_special_tokens_reach_the_template():
    source = "{{ bos_token }}{{ mood }}{{ documents[0].text }}{{ enable_thinking }}"
    fields = {"chat_template_kwargs": {"mood": "glad "}, "documents": [{"text": "d "}]}
    assert render(source, reasoning_effort="none", **fields) == "<s>glad d False"


def test_template_variables_cannot_replace_the_messages():
    hiding = {"messages": []}
    assert "Hi" in render(TURNS, ("user", "Hi"), chat_template_kwargs=hiding)


def test_blocks_are_trimmed_and_the_extra_tags_work():
    source = (
        "{% for n in [1, 2] %}\n"
        "  {% generation %}{{ n }}{% endgeneration %}\n"
        "  {% break %}\n"
        "{% endfor %}\n"
        "{{ strftime_now(' %Y') }}"
    )
    assert re.fullmatch(r"1 \d{4}", render(source))


@pytest.mark.parametrize(
    ("source", "ending"), [(TURNS, "1, "), (TURNS.replace("m.content", "m.content | trim"), "1,")]
)
def test_a_continued_message_is_left_open(source, ending):
    prompt = render(source, ("user", "1, "), ("assistant", "1, "), continue_final_message=True)
    assert prompt.endswith(f"</><assistant>{ending}")


def test_a_developer_becomes_the_system_only_where_the_template_lacks_the_role():
    turns = ("system", "a"), ("user", "b"), ("developer", "c")
    assert render(TURNS, *turns) == "<system>a\n\nc</><user>b</><assistant>"
    assert "<developer>c" in render(TURNS + "{{ 'developer' and '' }}", *turns)


def test_a_template_can_refuse_a_request():
    with pytest.raises(TemplateError, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


@pytest.mark.parametrize("code", ["raise_exception.__globals__.keys()", "messages.append(1)"])
def test_a_template_cannot_leave_its_sandbox(code):
    with pytest.raises(SecurityError):
        render("{{ " + code + " }}")
