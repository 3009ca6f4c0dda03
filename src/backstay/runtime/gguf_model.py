"""Fetch a small real model, and convert it once to the GGUF file that llama.cpp serves."""

import importlib.util
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backstay.records.problem import Problem

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from numpy import float32
    from numpy.typing import NDArray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors")
_HUB_WAIT_S = 30


def small_model(progress: Callable[[str], None]) -> Path:
    """The model's Q8_0 file. `progress` is told of each slow step, and of none once it exists."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "backstay"
    target = cache / "SmolLM2-135M-Instruct-Q8_0.gguf"
    try:
        if target.is_file():
            return target
        _require_extra()
        cache.mkdir(parents=True, exist_ok=True)
        progress(f"Downloading {MODEL} (270 MB)")
        files = _download()
        progress("Converting it to GGUF")
        # Built beside its place and then renamed, so that nobody ever finds half a file.
        with tempfile.TemporaryDirectory(dir=cache, prefix=".converting-") as scratch:
            partial = Path(scratch, target.name)
            _convert(files, partial)
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(target)
    except OSError as error:
        raise Problem(
            f"Cannot write the model in {cache}: {error.strerror or error}. "
            "It needs 150 MB there; set XDG_CACHE_HOME to use another folder."
        ) from error
    return target


def _require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("gguf", "numpy"))):
        raise Problem(
            "Converting the model needs the packages gguf and numpy. "
            'Run `pip install ".[gguf]"` in a checkout of Backstay, or `pip install gguf numpy`.'
        )


def _download() -> dict[str, Path]:
    from huggingface_hub import hf_hub_download

    try:
        return {n: Path(hf_hub_download(MODEL, n, etag_timeout=_HUB_WAIT_S)) for n in _FILES}
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        raise Problem(
            f"Cannot download {MODEL} ({type(error).__name__}). Check that huggingface.co can "
            "be reached, or set HF_ENDPOINT to a mirror, and that HF_HOME has 270 MB free."
        ) from error


def _convert(files: dict[str, Path], target: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(target, "llama")
    try:
        config, settings, tokenizer = (json.loads(files[n].read_bytes()) for n in _FILES[:3])
        _add_shape(writer, config)
        _add_tokenizer(writer, config, tokenizer)
        writer.add_chat_template(settings["chat_template"])
        _add_weights(writer, config, files["model.safetensors"])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    except (KeyError, ValueError) as error:
        raise Problem(
            f"The download of {MODEL} cannot be converted ({error!r}). "
            f"Remove it with `hf cache rm model/{MODEL}` and try again."
        ) from error
    finally:
        writer.close()


def _add_shape(writer: "GGUFWriter", config: dict[str, Any]) -> None:
    import gguf

    writer.add_name(MODEL.partition("/")[2])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer: "GGUFWriter", config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    from gguf import TokenType

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [TokenType.CONTROL if t in special else TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_weights(writer: "GGUFWriter", config: dict[str, Any], path: Path) -> None:
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_rows = config["hidden_size"] // config["num_attention_heads"]
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, weights in _tensors(path):
        renamed = names[name.removesuffix(".weight")] + ".weight"
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # ggml rotates neighbouring rows; the original pairs a head's first and second halves.
            halves = weights.reshape(-1, 2, head_rows // 2, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        if weights.ndim == 1:
            writer.add_tensor(renamed, weights)
        else:
            writer.add_tensor(renamed, gguf.quantize(weights, q8), raw_dtype=q8)


def _tensors(path: Path) -> "Iterator[tuple[str, NDArray[float32]]]":
    """Read by hand, since NumPy has no BF16: such a number is the upper half of a float32."""
    import numpy as np
    from gguf.utility import SafetensorsLocal

    with SafetensorsLocal(path) as tensors:
        for name, tensor in tensors.items():
            if tensor.dtype != "BF16":
                raise ValueError(f"{name} is {tensor.dtype}, not BF16")
            bits = tensor.mmap_bytes().view("<u2").astype(np.uint32) << 16
            yield name, bits.view(np.float32).reshape(tensor.shape)
