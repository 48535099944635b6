"""The settings of a Llama model, from its config.json or from the keys of its GGUF file.

Each setting that changes the model is either applied by llama.py, or refused here by its name.
"""

from dataclasses import dataclass
from typing import Any

Keys = dict[str, Any]

# The values at which a key of config.json leaves a plain Llama model as it is, beside null.
# Writers add many harmless keys, so these are the ones that Llama's runtimes and its kin read.
PLAIN_JSON: dict[str, list[Any]] = {
    "architectures": [["LlamaForCausalLM"], ["LLaMAForCausalLM"]],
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
# Each of a GGUF file's "llama." keys is a setting of the model, so an unknown one is refused.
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
    rope_theta: float
    norm_epsilon: float
    rope_factor: float = 1.0
    """Linear scaling divides the positions by this."""


def refusal(key: str, value: Any) -> ValueError:
    return ValueError(
        f"The model has {key} = {value!r}, which this example doesn't apply. Pass a plain Llama "
        "model, or add the setting to llama.py."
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

    if config.get("model_type") != "llama":
        raise refusal("model_type", config.get("model_type"))
    for key, plain in PLAIN_JSON.items():
        if key != "sliding_window" or config.get("use_sliding_window") is not False:
            require(key, config.get(key), plain)
    for kind in config.get("layer_types") or ():
        require("layer_types", kind, ["full_attention"])
    # The model's own code would take the place of Llama's.
    require("auto_map", (config.get("auto_map") or {}).get("AutoModelForCausalLM"), [])
    heads = number("num_attention_heads")
    head_size = number("head_dim", number("hidden_size") // heads)
    sizes = number("num_hidden_layers"), number("num_key_value_heads", heads), head_size
    theta, factor = _rope(config)
    return Config(*sizes, theta, number("rms_norm_eps", 1e-6), factor), heads


def _rope(config: Keys) -> tuple[float, float]:
    """The base and the linear factor. Transformers 5 gave "rope_scaling" a new name."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = dict(config.get(name) or {})
    outer = (config.get("rope_parameters") or {}).get("rope_theta", config.get("rope_theta"))
    theta = positive("rope_theta", rope.pop("rope_theta", 10000.0 if outer is None else outer))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    require(f"{name}.rope_type", kind, ["default", "linear"])
    factor = positive(f"{name}.factor", rope.pop("factor", None)) if kind == "linear" else 1.0
    rope.pop("original_max_position_embeddings", None)
    for key, value in rope.items():
        require(f"{name}.{key}", value, [1] if key in ("factor", "partial_rotary_factor") else [])
    return theta, factor


def from_gguf(metadata: Keys) -> tuple[Config, int]:
    """As `from_json`, with llama.cpp's defaults."""
    require("general.architecture", metadata["general.architecture"], ["llama"])
    prefix = "llama."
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
    return Config(*sizes, theta, epsilon, positive("llama.rope.scaling.factor", factor)), heads
