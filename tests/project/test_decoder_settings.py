"""The decoder in examples/ applies each setting that changes the model, or refuses it by name."""

import re

import llama_text
import numpy as np
import pytest
from checkpoint_files import write_folder, write_gguf
from llama_checkpoint import LAYER_NAMES, LAYER_PREFIXES, NAMES, load

JSON = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2}
JSON |= {"num_hidden_layers": 1, "rms_norm_eps": 1e-5}
GGUF = {"embedding_length": 32, "attention.head_count": 2, "block_count": 1}
GGUF |= {"attention.layer_norm_rms_epsilon": 1e-5}


@pytest.fixture
def model(tmp_path):
    """Writes and loads a Llama of one layer, with other keys, and other tensors or None."""

    def model(kind, keys, others=None):
        is_gguf = kind == "gguf"
        names = [theirs[is_gguf] for theirs in NAMES.values()]
        names += [f"{LAYER_PREFIXES[is_gguf]}.0.{n[is_gguf]}" for n in LAYER_NAMES.values()]
        tensors = {f"{n}.weight": np.ones(32 if "norm" in n else (32, 32), "f4") for n in names}
        tensors = {name: w for name, w in (tensors | (others or {})).items() if w is not None}
        if not is_gguf:
            return load(write_folder(tmp_path, tensors, JSON | keys))
        metadata = {f"llama.{key}": value for key, value in (GGUF | keys).items()}
        typed = {name: (w, "F32") for name, w in tensors.items()}
        return load(write_gguf(tmp_path / "model.gguf", typed, metadata))

    return model


@pytest.mark.parametrize(
    ("kind", "keys", "factor", "theta"),
    [
        ("gguf", {"rope.scale_linear": 4.0}, 4, 1e4),
        ("gguf", {"rope.scaling.factor": 2.0, "rope.scale_linear": 4.0}, 2, 1e4),
        ("gguf", {"rope.scaling.factor": 2.0, "rope.scaling.type": "linear"}, 2, 1e4),
        ("gguf", {"rope.scaling.factor": 2.0, "rope.scaling.type": "none"}, 1, 1e4),
        ("gguf", {"rope.scaling.factor": 0.0, "rope.freq_base": 500.0, "vocab_size": 32}, 1, 500),
        ("json", {"rope_scaling": {"type": "linear", "factor": 8.0}, "rope_theta": 500}, 8, 500),
        ("json", {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 9}}, 2, 9),
        ("json", {"rope_parameters": {"rope_type": "default"}, "rope_theta": 500}, 1, 500),
        ("json", {"sliding_window": 8, "use_sliding_window": False, "a_new_key": 1}, 1, 1e4),
    ],
)
def test_rope_turns_by_the_files_base_and_linear_factor(model, kind, keys, factor, theta):
    rates = float(theta) ** (-np.arange(8) / 8) / factor
    np.testing.assert_allclose(model(kind, keys)[0].rope_rates, rates, rtol=2.0**-50)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("json", "hidden_act", "gelu"),
        ("json", "sliding_window", 4),
        ("json", "layer_types", ["sliding_attention"]),
        ("json", "partial_rotary_factor", 0.5),
        ("json", "rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("json", "rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        ("json", "rope_traditional", True),
        ("json", "attention_bias", True),
        ("json", "is_causal", False),
        ("json", "architectures", ["LlamaForSequenceClassification"]),
        ("json", "auto_map", {"AutoModelForCausalLM": "own.Model"}),
        ("json", "model_type", "gemma"),
        ("json", "num_hidden_layers", None),
        ("gguf", "hidden_activation", "gelu"),
        ("gguf", "attention.sliding_window", 4),
        ("gguf", "attention.causal", False),
        ("gguf", "attention.scale", 0.5),
        ("gguf", "attention.value_length", 8),
        ("gguf", "attention.head_count_kv", [2]),
        ("gguf", "rope.dimension_count", 8),
        ("gguf", "rope.scaling.type", "yarn"),
        ("gguf", "rope.scaling.attn_factor", 1.5),
        ("gguf", "final_logit_softcapping", 30.0),
        ("gguf", "expert_count", 8),
    ],
)
def test_a_key_that_isnt_applied_is_refused_by_name(model, kind, key, value):
    with pytest.raises(ValueError, match=f"The model has .*{re.escape(key)}"):
        model(kind, {key: value})


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("json", "model.layers.0.self_attn.q_proj.bias"),
        ("json", "model.layers.0.self_attn.q_norm.weight"),
        ("json", "model.layers.1.input_layernorm.weight"),
        ("gguf", "blk.0.attn_k_norm.weight"),
    ],
)
def test_a_tensor_that_isnt_applied_is_refused_by_name(model, kind, name):
    with pytest.raises(ValueError, match=f"has the tensor {re.escape(name)}"):
        model(kind, {}, {name: np.ones(32, "f4")})


def test_the_config_and_the_tensors_must_agree(model):
    rates = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")}
    assert "head" not in model("json", {}, rates | {"lm_head.weight": None})[1]
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        model("json", {"tie_word_embeddings": False}, {"lm_head.weight": None})
    with pytest.raises(ValueError, match="tie_word_embeddings is true"):
        model("json", {"tie_word_embeddings": True}, {"lm_head.weight": np.zeros((32, 32), "f4")})
    with pytest.raises(ValueError, match=r"k_proj\.weight has 32 rows, but .* 1 heads of 16"):
        model("json", {"num_key_value_heads": 1})


@pytest.mark.parametrize(
    ("ends", "expected"), [((), [0, 3]), (("bos",), [4, 0, 3]), (("bos", "eos"), [4, 0, 3, 5])]
)
def test_a_gguf_tokenizer_keeps_added_tokens_whole_and_adds_the_ends(tmp_path, ends, expected):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab", "ba", "<s>", "</s>"]}
    keys |= {"merges": ["a b"], "token_type": [1, 1, 1, 4, 3, 3]}
    keys |= {"bos_token_id": 4, "eos_token_id": 5} | {f"add_{end}_token": True for end in ends}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert (
        llama_text.load(tmp_path / "model.gguf", metadata).tokenizer.encode("aba").ids == expected
    )
