import json
import sys
from pathlib import Path

import httpx
import huggingface_hub
import pytest

from backstay.records.problem import Problem
from backstay.runtime.gguf_model import small_model
from tests.support.llamacpp import llama_server

gguf = pytest.importorskip("gguf")
np = pytest.importorskip("numpy")

CONFIG = {
    "vocab_size": 3,
    "max_position_embeddings": 64,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
TOKENIZER = {
    "model": {"vocab": {"b": 2, "a": 1, "<s>": 0}, "merges": [["a", "b"]]},
    "added_tokens": [{"content": "<s>"}],
}


def safetensors(tensors):
    header, data = {}, b""
    for name, weights in tensors.items():
        bf16 = (weights.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(bf16)]
        header[name] = {"dtype": "BF16", "shape": weights.shape, "data_offsets": offsets}
        data += bf16
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A tiny model in place of the download, whose matrices hold n all along row n."""
    folder = tmp_path / "hub"
    folder.mkdir()
    rows = np.arange(8).repeat(32).reshape(8, 32)
    tensors = {f"model.layers.0.self_attn.{x}_proj.weight": rows for x in "kv"}
    tensors["model.norm.weight"] = np.full(32, -1.5)
    (folder / "model.safetensors").write_bytes(safetensors(tensors))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "tokenizer_config.json").write_text('{"chat_template": "t"}')
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: folder / file)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


def test_weights_are_widened_and_only_rotated_rows_are_reordered(hub):
    reader = gguf.GGUFReader(small_model(print))
    read = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    assert read["blk.0.attn_k.weight"][:, 0].round().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
    assert read["blk.0.attn_v.weight"][:, 0].round().tolist() == list(range(8))
    assert set(read["output_norm.weight"]) == {-1.5}
    assert reader.fields["tokenizer.ggml.tokens"].contents() == ["<s>", "a", "b"]


def test_it_is_converted_once_into_the_cache(hub, tmp_path):
    first, second = [], []
    path = small_model(first.append)
    assert small_model(second.append) == path
    assert first and not second
    assert list((tmp_path / "cache" / "backstay").iterdir()) == [path]


def test_a_write_that_fails_leaves_nothing(hub, tmp_path, monkeypatch):
    def full(writer):
        assert Path(writer.path).exists()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", full)
    with pytest.raises(Problem, match=r"No space left.*XDG_CACHE_HOME"):
        small_model(print)
    assert list((tmp_path / "cache" / "backstay").iterdir()) == []


def test_a_damaged_download_is_a_problem(hub):
    weights = hub / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(Problem, match="cannot be converted"):
        small_model(print)


def test_a_failed_download_is_a_problem(hub, monkeypatch):
    def refuse(*args, **options):
        raise httpx.ConnectError("refused")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(Problem, match="Cannot download"):
        small_model(print)


def test_a_missing_extra_says_how_to_install_it(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(Problem, match="pip install gguf numpy"):
        small_model(print)


@pytest.mark.real
def test_the_converted_model_answers_sensibly():
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"messages": [question], "temperature": 0, "max_tokens": 10}
    with llama_server() as server:
        url = f"{server.url}/v1/chat/completions"
        reply = httpx.post(url, json=body, timeout=60, trust_env=False)
    assert "Paris" in reply.json()["choices"][0]["message"]["content"]
