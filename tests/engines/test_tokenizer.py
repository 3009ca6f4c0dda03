import json
import threading

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from backstay.engines import tokenizer_files
from backstay.engines.tokenizer import Tokenizer
from backstay.records.problem import Problem

HELLO = {"messages": [{"role": "user", "content": "a b"}]}
CONTENT = "{{ messages[0].content }}"
TOOLS = [{"type": "function", "function": {"name": "f"}}]
TEXT = {"Sequence": {"id": "A", "type_id": 0}}
# One token a word, after <s>. Its truncation and padding would make every count 8.
WORDS = {
    "version": "1.0",
    "truncation": {"max_length": 8, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
    "padding": {
        "strategy": {"Fixed": 8},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "?",
    },
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, TEXT],
        "pair": [TEXT, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    },
    "model": {"type": "WordLevel", "vocab": {"?": 0, "<s>": 1}, "unk_token": "?"},
}


@pytest.fixture
def load(tmp_path):
    def load(files):
        for name, content in ({"tokenizer.json": WORDS} | files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(
                content if isinstance(content, str) else json.dumps(content)
            )
        return Tokenizer.load(str(tmp_path))

    return load


@pytest.mark.parametrize("words", [0, 2, 100])
def test_a_text_has_its_leading_token_and_is_neither_cut_nor_padded(load, words):
    assert load({}).count_text("a " * words) == words + 1


def test_the_file_itself_can_be_named(load, tmp_path):
    load({"chat_template.jinja": CONTENT})
    assert Tokenizer.load(str(tmp_path / "tokenizer.json")).count_chat(HELLO) == 2


def test_a_lone_surrogate_is_counted(load):
    tokenizer = load({"chat_template.jinja": CONTENT})
    assert tokenizer.count_text("a \ud83d b") == 4
    assert tokenizer.count_chat({"messages": [{"role": "user", "content": "a \udc00"}]}) == 2


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("token", ["<s>", {"content": "<s>"}])
def test_a_chat_has_only_the_leading_token_that_its_template_writes(load, file, token):
    tokenizer = load(
        {file: {"bos_token": token}, "chat_template.jinja": "{{ bos_token }} " + CONTENT}
    )
    assert tokenizer.count_chat(HELLO) == 3
    assert tokenizer.count_chat(HELLO | {"add_special_tokens": True}) == 4


NAMED = [{"name": "default", "template": "1"}, {"name": "tool_use", "template": "1 2"}]


@pytest.mark.parametrize(
    ("files", "counts"),
    [
        ({}, [None, None]),
        ({"tokenizer_config.json": {"chat_template": "1"}}, [1, 1]),
        ({"chat_template.json": {"chat_template": "1"}}, [1, 1]),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, [1, 2]),
        ({"tokenizer_config.json": {"chat_template": "1"}, "chat_template.jinja": "1 2"}, [2, 2]),
        ({"chat_template.jinja": "1", "additional_chat_templates/tool_use.jinja": "1 2"}, [1, 2]),
    ],
)
def test_the_template_is_found_wherever_a_model_keeps_it(load, files, counts):
    tokenizer = load(files)
    assert [tokenizer.count_chat(HELLO | extra) for extra in ({}, {"tools": TOOLS})] == counts


@pytest.mark.parametrize(
    "change",
    [
        {"chat_template": "mine"},
        {"chat_template_kwargs": {"chat_template": "mine"}},
        {"chat_template_kwargs": 3},
        {"messages": None},
        {"messages": []},
        {"messages": [{"role": "user", "content": 7}]},
        {"tools": ["x"]},
    ],
)
def test_a_request_that_cannot_be_rendered_gives_no_count(load, change):
    assert load({"chat_template.jinja": CONTENT}).count_chat(HELLO | change) is None


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"tokenizer.json": "version https://git-lfs"}, "is not a tokenizer"),
        ({"tokenizer.json": {"model": {"type": "Novel"}}}, "is not a tokenizer"),
        ({"tokenizer_config.json": "{"}, "is not a JSON object"),
        ({"chat_template.jinja": "{% for %}"}, "is not valid Jinja"),
    ],
)
def test_a_broken_file_is_a_problem(load, files, said):
    with pytest.raises(Problem, match=said):
        load(files)


def test_a_wrong_path_is_a_problem_without_asking_the_hub(tmp_path, monkeypatch):
    monkeypatch.delattr(tokenizer_files, "_from_hub")
    with pytest.raises(Problem, match="has no tokenizer"):
        Tokenizer.load(str(tmp_path))
    for path in (str(tmp_path / "absent"), "./absent", "absent/tokenizer.json", "", "a\0b"):
        with pytest.raises(Problem, match="does not exist"):
            Tokenizer.load(path)


def test_only_small_files_are_fetched_from_the_hub(load, tmp_path, monkeypatch):
    load({"chat_template.jinja": CONTENT})
    asked = []

    def download(name, file, **options):
        asked.append(file)
        if not (tmp_path / file).exists():
            raise EntryNotFoundError(file)
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert Tokenizer.load("org/model").count_chat(HELLO) == 2
    assert all(file.endswith((".json", ".jinja")) for file in asked)


def test_a_silent_hub_is_given_up_on_for_the_cached_copy(load, tmp_path, monkeypatch):
    over = threading.Event()

    def download(name, file, local_files_only=False):
        if not local_files_only:
            over.wait()
        if not (tmp_path / file).exists():
            raise EntryNotFoundError(file)
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(tokenizer_files, "HUB_WAIT_S", 0.01)
    try:
        with pytest.raises(Problem, match="no answer in"):
            Tokenizer.load("org/model")
        load({})
        assert Tokenizer.load("org/model").count_text("a") == 2
    finally:
        over.set()
