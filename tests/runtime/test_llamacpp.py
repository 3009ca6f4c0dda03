from pathlib import Path

import pytest

from backstay.records.problem import Problem
from backstay.runtime.llamacpp import command, find_server


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("BACKSTAY_LLAMA_SERVER", raising=False)
    return tmp_path


def test_the_variable_comes_before_the_path(folder, monkeypatch):
    for name in ("llama-server", "mine"):
        (folder / name).touch(0o755)
    assert find_server() == folder / "llama-server"
    monkeypatch.setenv("BACKSTAY_LLAMA_SERVER", str(folder / "mine"))
    assert find_server() == folder / "mine"


def test_a_wrong_variable_is_not_passed_over(folder, monkeypatch):
    (folder / "llama-server").touch(0o755)
    monkeypatch.setenv("BACKSTAY_LLAMA_SERVER", str(folder))
    with pytest.raises(Problem, match="not a program"):
        find_server()


def test_a_missing_server_says_how_to_get_one(folder):
    with pytest.raises(Problem, match="conda-forge"):
        find_server()


def test_the_command_stays_on_loopback_and_carries_each_choice():
    line = command(
        Path("srv"), Path("a b.gguf"), port=9, alias="x", slots=3, context_tokens=600, threads=5
    )
    flags = ("--host", "--port", "--model", "--alias", "--parallel", "--ctx-size", "--threads")
    chosen = [line[line.index(flag) + 1] for flag in flags]
    assert chosen == ["127.0.0.1", "9", "a b.gguf", "x", "3", "600", "5"]
