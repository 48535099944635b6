"""Finds a Llama or Qwen model, and reads its GGUF file or Hugging Face folder for llama.py."""

import contextlib
import dataclasses
import itertools
import json
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llama_config
import numpy as np
from llama_config import Config

import jax_gemv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json"]
TEXT_FILES = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"]
"""A model may lack these."""
WEIGHTS = "model.safetensors"
GROUP_SIZE = 32
# These formats need rows of a multiple of 256. Other rows get the one beside them, as in llama.cpp.
SHORT_ROWS = {
    "q2_k": "int4",
    "q3_k": "int4",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "int8",
    "iq4_xs": "iq4_nl",
}
FORMATS = ["bf16", "int8", "int4", "uint4", "q5_0", "q5_1", "iq4_nl", "mxfp4", "nf4", *SHORT_ROWS]
# Our names, then Hugging Face's and GGUF's.
NAMES = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
}
LAYER_PREFIXES = ("model.layers", "blk")
LAYER_NAMES = {
    "attention_norm": ("input_layernorm", "attn_norm"),
    "q": ("self_attn.q_proj", "attn_q"),
    "k": ("self_attn.k_proj", "attn_k"),
    "v": ("self_attn.v_proj", "attn_v"),
    "output": ("self_attn.o_proj", "attn_output"),
    "mlp_norm": ("post_attention_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
}
QWEN3_NAMES = {
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
}
ROPE_FACTORS = "rope_freqs"
"""In a GGUF file, Llama 3's scaling of RoPE is a tensor."""
# RoPE's rates follow from the config, and the activations stay in f32 instead of being rounded.
NOT_NEEDED = re.compile(r".*\.(inv_freq|(input|output|activation|[qkv]|kv)_\w*(scale|zero_point))")

Weights = dict[str, Any]


def download(name: str) -> str:
    """It asks for each file by name, since some mirrors of the hub don't list a model's files."""
    from huggingface_hub import errors, hf_hub_download

    try:
        shards = {hf_hub_download(name, WEIGHTS)}
    except errors.EntryNotFoundError:
        index = json.loads(Path(hf_hub_download(name, f"{WEIGHTS}.index.json")).read_bytes())
        shards = {hf_hub_download(name, shard) for shard in set(index["weight_map"].values())}
    for file in FILES:
        hf_hub_download(name, file)
    for file in TEXT_FILES:
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(name, file)
    return str(Path(shards.pop()).parent)


def find(model: str) -> Path:
    """A GGUF file or a folder as it is, or a download from the Hugging Face hub."""
    if Path(model).is_file() or model.endswith(".gguf"):
        return Path(model)
    if not Path(model).is_dir():
        model = download(model)
    if missing := [name for name in FILES if not Path(model, name).exists()]:
        raise ValueError(f"{model} lacks {', '.join(missing)}. Pass a small Llama model's folder.")
    return Path(model)


def load(path: Path, format: str | None = None) -> tuple[Config, Weights]:
    return arrange(jax_gemv.load(path), format)


def arrange(checkpoint: Any, format: str | None = None) -> tuple[Config, Weights]:
    """The weights, with a list of layers whose projections are tuples of matrices; see `join`.

    The matrices get `format`. By default quantized ones and those of a GGUF file stay as they are,
    and others become bf16.
    """
    is_gguf = "general.architecture" in checkpoint.metadata
    read_config = llama_config.from_gguf if is_gguf else llama_config.from_json
    config, heads = read_config(checkpoint.metadata)
    unused = {name for name in checkpoint if not NOT_NEEDED.fullmatch(name)}

    family = checkpoint.metadata["general.architecture" if is_gguf else "model_type"]
    layer_names = LAYER_NAMES | (QWEN3_NAMES if family == "qwen3" else {})

    def tensor(name: str, kind: str = "weight") -> Any:
        if (w := checkpoint.get(f"{name}.{kind}")) is None:
            raise ValueError(f"The checkpoint lacks {name}.{kind}. Pass a whole {family} model.")
        unused.discard(f"{name}.{kind}")
        if w.ndim == 1:
            return w.astype(jnp.float32)
        if format or not (is_gguf or isinstance(w, jax_gemv.QuantizedMatrix)):
            return convert(dense(w), format or "bf16")
        return w

    def layer(number: int) -> Weights:
        prefix = f"{LAYER_PREFIXES[is_gguf]}.{number}"
        w = {name: tensor(f"{prefix}.{theirs[is_gguf]}") for name, theirs in layer_names.items()}
        for name, count in ("q", heads), ("k", config.kv_heads), ("v", config.kv_heads):
            if len(w[name]) != count * config.head_size:
                raise ValueError(
                    f"{prefix}.{LAYER_NAMES[name][is_gguf]}.weight has {len(w[name])} rows, but "
                    f"the config says {count} heads of {config.head_size}."
                )
        if family == "qwen2":
            biases = [tensor(f"{prefix}.{LAYER_NAMES[name][is_gguf]}", "bias") for name in "qkv"]
            w["qkv_bias"] = jnp.concatenate(biases)
        if is_gguf and family == "llama":
            w |= {name: _in_halves(w[name], config.head_size) for name in "qk"}
        w["qkv"] = join(w.pop("q"), w.pop("k"), w.pop("v"))
        w["gate_up"] = join(w.pop("gate"), w.pop("up"))
        return w | {"output": (w["output"],), "down": (w["down"],)}

    names = {name: theirs[is_gguf] for name, theirs in NAMES.items()}
    if _is_tied(checkpoint, *(f"{names[name]}.weight" for name in ("embedding", "head"))):
        del names["head"]
    weights = {name: tensor(theirs) for name, theirs in names.items()}
    weights["layers"] = [layer(number) for number in range(config.layers)]
    if f"{ROPE_FACTORS}.weight" in checkpoint:
        rates = np.divide(config.rope_rates, np.asarray(tensor(ROPE_FACTORS)))
        config = dataclasses.replace(config, rope_rates=tuple(rates.tolist()))
    if unused:
        raise ValueError(
            f"The model has the tensor {min(unused)}, which this example doesn't apply. Pass a "
            "plain Llama or Qwen model, or add the tensor to llama.py."
        )
    return config, weights


def _is_tied(checkpoint: Any, embedding: str, head: str) -> bool:
    """Whether the embedding serves as the head, which the checkpoint then lacks."""
    says_tied = checkpoint.metadata.get("tie_word_embeddings")
    if head not in checkpoint:
        return says_tied is not False
    # Runtimes differ on which of the two they would use. A quantized one is a rounded copy.
    both = [checkpoint[head], checkpoint.get(embedding)]
    if says_tied and all(isinstance(w, jax.Array) for w in both) and not jnp.array_equal(*both):
        raise ValueError(f"tie_word_embeddings is true, but {head} differs from {embedding}.")
    return False


def convert(w: jax.Array, format: str) -> Any:
    if format == "bf16":
        return w.astype(jnp.bfloat16)
    if w.shape[-1] % 256:
        format = SHORT_ROWS.get(format, format)
    has_free_groups = "int" in format or format == "nf4"
    return jax_gemv.quantize(w, format, group_size=GROUP_SIZE if has_free_groups else None)


def dense(w: Any) -> jax.Array:
    return w.dequantize() if isinstance(w, jax_gemv.QuantizedMatrix) else w


def join(*matrices: Any) -> tuple[Any, ...]:
    """Matrices that multiply the same vector. Neighbours of one type become one, to save calls."""

    def kind(w: Any) -> Any:
        leaves, structure = jax.tree.flatten(w)
        if any(len(leaf) != len(w) for leaf in leaves):  # Act-order's permutation is its own.
            return object()
        return structure, [(leaf.dtype, leaf.shape[1]) for leaf in leaves]

    return tuple(
        jax.tree.map(lambda *leaves: jax.device_put(np.concatenate(leaves)), *run)
        for _, run in itertools.groupby(matrices, kind)
    )


def formats(weights: Weights) -> str:
    """Those of the layers' matrices."""
    matrices = jax.tree.leaves(weights["layers"], is_leaf=lambda w: hasattr(w, "ndim"))
    names = {
        w.format if isinstance(w, jax_gemv.QuantizedMatrix) else w.dtype.name
        for w in matrices
        if w.ndim == 2
    }
    return ", ".join(sorted(names)).replace("bfloat16", "bf16")


def _in_halves(w: Any, head_size: int) -> Any:
    """GGUF orders the rows of q and k so that RoPE turns neighbours. Ours turns a head's halves."""
    order = np.arange(len(w)).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
    return jax.tree.map(lambda leaf: np.asarray(leaf)[order], w)
