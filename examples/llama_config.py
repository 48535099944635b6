"""The settings of a Llama or Qwen model, from its config.json or from the keys of its GGUF file.

Each setting that changes the model is either applied by llama.py, or refused here by its name.
"""

import math
from dataclasses import dataclass
from typing import Any

Keys = dict[str, Any]
FAMILIES = ["llama", "qwen2", "qwen3"]

# The values at which a key of config.json leaves a plain Llama model as it is, beside null.
# Writers add many harmless keys, so these are the ones that Llama's runtimes and its kin read.
PLAIN_JSON: dict[str, list[Any]] = {
    "architectures": [[f"{name}ForCausalLM"] for name in ("Llama", "LLaMA", "Qwen2", "Qwen3")],
    "model_file": [],
    "hidden_act": ["silu", "swish"],
    "hidden_activation": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
    "rope_traditional": [False],
    "no_rope_layers": [[]],
    "sliding_window": [0],
    "attention_chunk_size": [],
    "is_causal": [True],
    "use_bidirectional_attention": [False],
    "use_mrope": [False],
    "dual_chunk_attention_config": [],
    "clip_qkv": [],
    "attn_logit_softcapping": [0],
    "final_logit_softcapping": [0],
    "query_pre_attn_scalar": [],
    "attention_multiplier": [],
    "embedding_multiplier": [1],
    "residual_multiplier": [1],
    "logits_scaling": [1],
    "logit_scale": [1],
    "scale_emb": [1],
    "scale_depth": [],
}
# Each GGUF key that begins with the family is a setting of the model, so an unknown one is refused.
PLAIN_GGUF: dict[str, list[Any]] = {
    "hidden_activation": ["silu", "swish"],
    "expert_count": [0],
    "expert_used_count": [0],
    "use_parallel_residual": [False],
    "attention.causal": [True],
    "attention.sliding_window": [0],
    "attention.max_alibi_bias": [0],
    "attention.clamp_kqv": [0],
    "attention.scale": [0],
    "rope.scaling.type": ["none", "linear"],
    "rope.scaling.attn_factor": [1],
    "pooling_type": [0],
    "tensor_data_layout": ["Meta AI original pth"],
}
HARMLESS_GGUF = (
    *("context_length", "vocab_size", "feed_forward_length"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
)


@dataclass(frozen=True)
class Config:
    layers: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_rates: tuple[float, ...]
    """The angle by which each pair of a head's elements turns, from one position to the next."""


def rope_rates(head_size: int, theta: float, factor: float = 1) -> tuple[float, ...]:
    return tuple(theta ** (-i / head_size) / factor for i in range(0, head_size, 2))


def refusal(key: str, value: Any) -> ValueError:
    return ValueError(
        f"The model has {key} = {value!r}, which this example doesn't apply. Pass a plain Llama "
        "or Qwen model, or add the setting to llama.py."
    )


def require(key: str, value: Any, plain: list[Any]) -> None:
    if value is not None and value not in plain:
        raise refusal(key, value)


def positive(key: str, value: Any) -> Any:
    """A list, which some models have with a value for each layer, is refused too."""
    if type(value) not in (int, float) or not value > 0:
        raise refusal(key, value)
    return value


def from_json(config: Keys) -> tuple[Config, int]:
    """The config, and the number of heads."""

    def number(key: str, default: Any = None) -> Any:
        return positive(key, default if config.get(key) is None else config[key])

    if config.get("model_type") not in FAMILIES:
        raise refusal("model_type", config.get("model_type"))
    is_llama = config["model_type"] == "llama"
    for key, plain in PLAIN_JSON.items():
        if key != "sliding_window" or config.get("use_sliding_window", is_llama):
            require(key, config.get(key), plain)
    for kind in config.get("layer_types") or ():
        require("layer_types", kind, ["full_attention"])
    # The model's own code would take the place of Llama's.
    require("auto_map", (config.get("auto_map") or {}).get("AutoModelForCausalLM"), [])
    heads = number("num_attention_heads")
    usual = 128 if config["model_type"] == "qwen3" else number("hidden_size") // heads
    head_size = number("head_dim", usual)
    sizes = number("num_hidden_layers"), number("num_key_value_heads", heads), head_size
    return Config(*sizes, number("rms_norm_eps", 1e-6), _rope(config, head_size)), heads


def _as_in_llama_3(rate: float, factor: float, low: float, high: float, context: float) -> float:
    """Pairs that turn under `low` times in the trained context are slowed, and over `high` not."""
    kept = min(max((context * rate / (2 * math.pi) - low) / (high - low), 0), 1)
    return rate * (kept + (1 - kept) / factor)


def _rope(config: Keys, head_size: int) -> tuple[float, ...]:
    """Transformers 5 gave "rope_scaling" a new name."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = dict(config.get(name) or {})
    outer = (config.get("rope_parameters") or {}).get("rope_theta", config.get("rope_theta"))
    theta = positive("rope_theta", rope.pop("rope_theta", 10000.0 if outer is None else outer))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    require(f"{name}.rope_type", kind, ["default", "linear", "llama3"])

    def take(key: str) -> float:
        return positive(f"{name}.{key}", rope.pop(key, None))

    rates = rope_rates(head_size, theta, take("factor") if kind == "linear" else 1)
    if kind == "llama3":
        keys = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
        factor, low, high, context = map(take, keys)
        if high <= low:
            raise refusal(f"{name}.high_freq_factor", high)
        rates = tuple(_as_in_llama_3(rate, factor, low, high, context) for rate in rates)
    rope.pop("original_max_position_embeddings", None)
    for key, value in rope.items():
        require(f"{name}.{key}", value, [1] if key in ("factor", "partial_rotary_factor") else [])
    return rates


def from_gguf(metadata: Keys) -> tuple[Config, int]:
    """As `from_json`, with llama.cpp's defaults."""
    require("general.architecture", metadata["general.architecture"], FAMILIES)
    prefix = metadata["general.architecture"] + "."
    keys = {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}

    def take(key: str, default: Any = None) -> Any:
        return positive(prefix + key, keys.pop(key, default))

    heads = take("attention.head_count")
    head_size = take("attention.key_length", take("embedding_length") // heads)
    sizes = take("block_count"), take("attention.head_count_kv", heads), head_size
    theta, epsilon = take("rope.freq_base", 10000.0), take("attention.layer_norm_rms_epsilon")
    # A factor with no type is linear, and one of 0 is none. The second key is its older name.
    factor = keys.pop("rope.scaling.factor", keys.pop("rope.scale_linear", 0))
    if not factor or keys.get("rope.scaling.type") == "none":
        factor = 1.0
    plain = PLAIN_GGUF | {
        "attention.value_length": [head_size],
        "rope.dimension_count": [head_size],
    }
    for key, value in keys.items():
        if key not in HARMLESS_GGUF:
            require(prefix + key, value, plain.get(key, []))
    rates = rope_rates(head_size, theta, positive(f"{prefix}rope.scaling.factor", factor))
    return Config(*sizes, epsilon, rates), heads
