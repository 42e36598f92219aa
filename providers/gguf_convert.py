"""Convert a SmolLM-family model from safetensors to 8-bit GGUF, with numpy alone."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal

from crewrt.errors import LLMConfigurationError

_SMOLLM_VOCABULARY = 49152


def check_convertible(config_file: Path, repository: str) -> None:
    # Each family needs its own tokenizer rules, and the wrong ones give nonsense without any error.
    config = json.loads(config_file.read_bytes())
    is_smollm = config.get("model_type") == "llama" and config.get("vocab_size") == _SMOLLM_VOCABULARY
    if not is_smollm or config.get("rope_scaling") or config.get("attention_bias"):
        raise LLMConfigurationError(
            f"{repository} has no GGUF file, and only SmolLM models are converted here. "
            f"Use a GGUF repository (often named {repository}-GGUF), or the path of a .gguf file."
        )


def convert(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, source, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in _tensors(source):
        gguf_name = names.get_name(name, try_suffixes=(".weight",)) or name
        if weights.ndim == 1:
            writer.add_tensor(gguf_name, weights)
            continue
        count = heads.get(name.split(".")[-2])
        ordered = _interleave(weights, count) if count else weights
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(gguf_name, gguf.quants.quantize(ordered, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := json.loads((source / "tokenizer_config.json").read_bytes()).get("chat_template"):
        writer.add_chat_template(template)


def _tensors(source: Path) -> Iterator[tuple[str, Any]]:
    for file in sorted(source.glob("model*.safetensors")):
        with SafetensorsLocal(file) as tensors:
            for name, tensor in tensors.items():
                raw = tensor.mmap_bytes()
                if tensor.dtype == "BF16":  # numpy has no such type; it is the top half of a float32
                    values = (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
                else:
                    values = raw.view({"F16": "<f2", "F32": "<f4"}[tensor.dtype]).astype(np.float32)
                yield name, np.asarray(values).reshape(tensor.shape)


def _interleave(weights: Any, heads: int) -> Any:
    """The checkpoint keeps the two rotary halves of a head apart; llama.cpp wants them alternating."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
