"""GGUF files of a real model: converted from its folder, and quantized by llama.cpp."""

import ctypes
import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  With it, NumPy reads bf16.
import numpy as np
import safetensors.numpy


def convert_to_gguf(folder: Path, path: Path) -> Path:
    """SmolLM2 in bf16, with the names, keys and order of rows that llama.cpp expects."""
    config, tokenizer = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer")
    )
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for theirs, w in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if "q_proj" in theirs or "k_proj" in theirs:
            halves = w.reshape(-1, 2, config["hidden_size"] // heads // 2, w.shape[-1])
            w = halves.swapaxes(1, 2).reshape(w.shape)
        name = str(names.get_name(theirs, try_suffixes=[".weight"]))
        if w.ndim == 1:
            writer.add_tensor(name, w.astype(np.float32))
        else:
            writer.add_tensor(name, w.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)

    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(config["rope_theta"]))

    model, special = tokenizer["model"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([int(kinds.CONTROL if t in special else kinds.NORMAL) for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize_gguf(source: Path, path: Path, mix: str) -> Path:
    """As `llama-quantize source path mix` does."""
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp couldn't quantize {source} to {mix}")
    return path
