"""What a folder says of a layer outside of its codes and scales is applied, or refused by name."""

import json

import checkpoint_files as files
import jax
import numpy as np
import pytest
from checkpoint_files import write_folder, write_layer, write_safetensors

from jax_gemv import QuantizedMatrix, load

EPS = np.finfo(np.float32).eps
INDEX = "model.safetensors.index.json"
METHODS = {
    "gptq": files.gptq,
    "awq": files.awq,
    "compressed": files.compressed,
    "int8": lambda rng: files.compressed(rng, bits=8, size=-1, packed=False),
    "fp8": files.fp8,
    "mxfp4": files.mxfp4,
    "mlx": files.mlx,
    "modelopt": files.modelopt,
    "bitsandbytes": files.bitsandbytes,
    "autoround": files.autoround,
}


def assert_layer(path, weights, name="layer", roundings=0):
    q = load(path)[f"{name}.weight"]
    assert q.shape == weights.shape and q.axis == -1
    got = jax.jit(QuantizedMatrix.dequantize)(q)
    np.testing.assert_allclose(got, weights.astype(np.float32), rtol=roundings * EPS)


def refused(path, message):
    with pytest.raises(ValueError, match=f"^Can't load {path}: .*{message}"):
        load(path)


def named(name, parts):
    return {name + ending: part for ending, part in parts.items()}


def transforms(*locations):
    apply = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"transform_config": {"config_groups": {"v": {"type": "hadamard", "apply": apply}}}}


@pytest.mark.parametrize(
    ("block", "settings"),
    [
        ((1, -1), {"weight_scale_semantics": "inverse"}),
        ((-1, -1), {"meta": {"quantizer": ["gptqmodel:7.6.0"]}}),
        ((8, 32), {"weight_scale_semantics": "inverse", "weight_block_size": [8, 32]}),
    ],
)
def test_gptqmodels_fp8_scales_divide(tmp_path, rng, block, settings):
    parts, config, weights = files.fp8(rng, block=block)
    factors = parts[".weight_scale_inv"]
    parts[".weight_scale_inv"] = 1 / (factors.squeeze() if -1 in block else factors)
    config["quantization_config"] = {"quant_method": "fp8"} | settings
    assert_layer(write_layer(tmp_path, parts, config), weights, roundings=3)


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("gptq", {"rotation": "hadamard"}, "'rotation' says"),
        ("awq", {"rotation_config": {"block_size": 32}}, "'rotation_config' says"),
        ("gptq", {"adapter": {"name": "lora", "rank": 8}}, "'adapter' says"),
        ("gptq", {"dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "'adapter' says"),
        ("fp8", {"weight_scale_semantics": "log"}, "'weight_scale_semantics' is 'log'"),
        (
            "fp8",
            {"weight_scale_method": "block", "dynamic": {"+:l": {"weight_block_size": [16, 60]}}},
            "'dynamic' gives",
        ),
        *(
            ("compressed", transforms("weight_input", place), f"'transform_config'.*'{place}'")
            for place in ("input", "output", "k_cache", "q_attn")
        ),
    ],
)
def test_a_key_that_changes_layers_is_refused(tmp_path, rng, method, change, message):
    parts, config, _ = METHODS[method](rng)
    config["quantization_config"] |= change
    refused(write_layer(tmp_path, parts, config), message)


def test_a_key_counts_in_the_methods_own_file_too(tmp_path, rng):
    write_layer(tmp_path, *files.gptq(rng)[:2])
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "rotation": "random"}')
    refused(tmp_path, "'rotation' says")


def test_mlxs_rotated_modules_are_refused(tmp_path, rng):
    parts, config, weights = files.mlx(rng)
    modules = [{"path": "layer", "block": 0}]
    assert_layer(write_layer(tmp_path, parts, config | {"modules": modules}), weights)
    modules[0]["block"] = 128
    refused(write_layer(tmp_path, parts, config | {"modules": modules}), "'block' of 'layer'")


def test_gptqmodels_planar_bits_are_refused(tmp_path, rng):
    parts, config, _ = files.gptq(rng, bits=6, version=2)
    config["quantization_config"]["meta"] = {"quantizer": ["gptqmodel:7.6.0"]}
    refused(write_layer(tmp_path, parts, config), "'bits' is 6")


def test_harmless_keys_and_tensors_and_fused_transforms_load(tmp_path, rng):
    parts, config, weights = files.compressed(rng)
    config["quantization_config"] |= transforms("weight_input", "weight_output")
    config["quantization_config"] |= {"rotation": None, "a_new_key": {"nested": 1}}
    harmless = (".input_scale", ".k_scale", ".e_score_correction_bias", ".v_weight_input.weight")
    others = dict.fromkeys((*harmless, "_norm.weight", "_scale"), np.ones(1, "f4"))
    assert_layer(write_layer(tmp_path, parts | others, config), weights)
    assert set(named("layer", others)) < set(load(tmp_path))


@pytest.mark.parametrize("ending", [".signs", ".pre_quant_scale", ".lora_A.weight"])
@pytest.mark.parametrize("method", METHODS)
def test_an_unknown_tensor_beside_a_quantized_layer_is_refused(tmp_path, rng, method, ending):
    parts, config, _ = METHODS[method](rng)
    write_layer(tmp_path, parts | {ending: np.ones(128, "f4")}, config)
    refused(tmp_path, f"'layer{ending}' lies beside the quantized 'layer.weight'")


@pytest.mark.parametrize(
    ("method", "ending", "part"),
    [
        ("compressed", ".weight_global_scale", np.float32([3])),
        ("int8", ".weight_packed", np.ones((20, 32), "i4")),
        ("fp8", ".weight_scale", np.ones((3, 3), "f4")),
        ("awq", ".g_idx", np.arange(128, dtype="i4") % 4),
        ("mxfp4", "_offsets", np.ones(3, "f4")),
        ("awq", "_act.scales", np.full(32, 2, "f2")),
    ],
)
def test_a_part_that_the_scheme_would_pass_over_is_refused(tmp_path, rng, method, ending, part):
    parts, config, _ = METHODS[method](rng)
    refused(write_layer(tmp_path, parts | {ending: part}, config), f"'layer{ending}'")


@pytest.mark.parametrize(
    ("dtype", "codes", "factor"),
    [
        ("int8", "l.weight", "l.weight_scale"),
        ("int8", "l.weight", "l.SCB"),
        ("uint8", "l.weight", "l.weight.absmax"),
        ("uint32", "l.weight", "l.scales"),
        ("float8_e4m3fn", "l.weight", "l.qscale_weight"),
        ("float8_e4m3fn", "l.weight", "l.scale_weight"),
        ("float8_e4m3fn", "experts.up", "experts.up_scale"),
    ],
)
def test_codes_that_no_config_describes_are_refused(tmp_path, rng, dtype, codes, factor):
    tensors = {codes: np.ones((4, 32), dtype), factor: np.ones((4, 1), "f4")}
    write_folder(tmp_path, tensors, {})
    for path in tmp_path, tmp_path / "model.safetensors":
        refused(path, f"'{codes}' holds codes, as '{factor}' shows, but no config")
    refused(write_folder(tmp_path, tensors, files.gptq(rng)[1]), "'gptq', has no such layers")


def test_integers_that_pass_for_no_weights_stay_arrays(tmp_path, rng):
    tensors = {"w.codes": np.ones((4, 32), "u1"), "w.scales": np.ones((4, 1), "f4")}
    tensors |= {"table.weight": np.ones((4, 4), "i4"), "table.bias": np.ones(4, "f4")}
    tensors |= named("packed", files.gptq(rng)[0])
    assert set(load(write_safetensors(tmp_path / "alone", tensors))) == set(tensors)


@pytest.mark.parametrize("method", ["int8", "fp8", "mlx"])
def test_a_file_by_itself_is_read_with_the_config_beside_it(tmp_path, rng, method):
    parts, config, weights = METHODS[method](rng)
    assert_layer(write_layer(tmp_path / "one", parts, config) / "model.safetensors", weights)
    shards = write_layer(tmp_path / "several", parts, config, shards=len(parts))
    refused(min(shards.glob("*.safetensors")), "its part .* is missing")
    (shards / "config.json").unlink()
    refused(min(shards.glob("*.safetensors")), r"'layer\.weight' may hold codes")


def test_the_settings_may_be_nested_under_any_key_but_must_agree(tmp_path, rng):
    parts, config, weights = METHODS["int8"](rng)
    for nested in {"llm_config": config}, {"thinker_config": {"text_config": config}}:
        assert_layer(write_layer(tmp_path, parts, nested), weights)
    differing = {"text_config": config, "vision_config": files.awq(rng)[1]}
    refused(write_layer(tmp_path, parts, differing), "'text_config' and 'vision_config'")


@pytest.mark.parametrize("scheme", ["compressed-tensors", "TENSOR", "BLOCK"])
def test_mistrals_folders(tmp_path, rng, scheme):
    if scheme == "compressed-tensors":
        parts, config, weights = METHODS["int8"](rng)
        settings, scales = config["quantization_config"], parts[".weight_scale"]
    else:
        parts, _, weights = files.fp8(rng, block=(16, 64) if scheme == "BLOCK" else (-1, -1))
        settings = {"qformat_weight": "fp8_e4m3", "qscheme_weight": scheme}
        settings |= {"block_size_out": 16, "block_size_in": 64}
        scales = parts[".weight_scale_inv"]
    parts = {".weight": parts[".weight"], ".qscale_weight": scales, ".qscale_act": np.float32(1)}
    write_safetensors(tmp_path / "consolidated.safetensors", named("layer", parts))
    (tmp_path / "params.json").write_text(json.dumps({"quantization": settings}))
    assert_layer(tmp_path, weights)
    assert load(tmp_path).metadata == {"quantization": settings}


def test_the_whole_file_wins_over_an_index_unless_it_is_a_shard(tmp_path):
    def loaded():
        return {name: w.item() for name, w in load(tmp_path).items()}

    write_folder(tmp_path, {"a": np.float32(1), "b": np.float32(2)}, {}, shards=2)
    write_safetensors(tmp_path / "model.safetensors", {"a": np.float32(3)})
    assert loaded() == {"a": 3}
    places = {"a": "model.safetensors", "b": "model-00002-of-00002.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    assert loaded() == {"a": 3, "b": 2}
    write_safetensors(tmp_path / "named.safetensors", {"a": np.float32(4)})
    (tmp_path / "config.json").write_text('{"transformers_weights": "named.safetensors"}')
    assert loaded() == {"a": 4}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("inner", [32, 64], ids=["square gate_up", "square down"])
def test_fp8_experts_are_out_by_in_whichever_way_they_are_stored(
    tmp_path, rng, inner, is_transposed
):
    tensors, expected = {}, {}
    for name, shape in ("gate_up_proj", (2, 2 * inner, 64)), ("down_proj", (2, 64, inner)):
        stored = (2, shape[2], shape[1]) if is_transposed else shape
        parts, config, weights = files.fp8(rng, stored, (32, 64))
        tensors |= {f"e.{name}{end.removeprefix('.weight')}": part for end, part in parts.items()}
        expected[f"e.{name}"] = weights.mT if is_transposed else weights
    write_folder(tmp_path, tensors, config | {"model_type": "qwen3_vl_moe"})
    for name, weights in expected.items():
        assert_layer(tmp_path, weights, name)


def test_a_lone_stack_of_experts_needs_the_models_width_or_its_writer(tmp_path, rng):
    parts, config, weights = files.fp8(rng, (2, 64, 96), (32, 32))
    tensors = {f"e.gate_up_proj{end.removeprefix('.weight')}": part for end, part in parts.items()}
    config |= {"model_type": "qwen3_vl_moe"}
    assert_layer(write_folder(tmp_path, tensors, config), weights.mT, "e.gate_up_proj")
    config |= {"transformers_version": "5.2.0"}
    refused(write_folder(tmp_path, tensors, config), r"'e\.gate_up_proj\.weight': .*\(in, out\)")
    write_folder(tmp_path, tensors, config | {"text_config": {"hidden_size": 64}})
    assert_layer(tmp_path, weights.mT, "e.gate_up_proj")


def centred_mlx(rng, bits, size):
    """As in a trained layer, each group has weights of both signs."""
    parts, _, _ = files.mlx(rng, bits=bits, size=size)
    codes = rng.integers(0, 2**bits, (12, 128))
    parts[".weight"] = files.stream(codes, bits, np.uint32)
    parts[".biases"] = -parts[".scales"] * 2 ** (bits - 1)
    return parts, np.repeat(parts[".scales"].astype(float), size, -1) * (codes - 2 ** (bits - 1))


MLX = {"quantization": {"bits": 4, "group_size": 64}}


@pytest.mark.parametrize(
    ("name", "sizes", "bits", "size"),
    [
        ("lm_head", {"hidden_size": 128}, 8, 32),
        ("mlp.gate", {"text_config": {"hidden_size": 128}}, 8, 64),
        ("attn.o_proj", {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 64}, 2, 128),
        ("mlp.down_proj", {}, 8, 32),
        ("any", {}, 5, 64),
    ],
)
def test_an_unlisted_mlx_layer_has_the_bits_that_its_width_calls_for(
    tmp_path, rng, name, sizes, bits, size
):
    parts, _, weights = files.mlx(rng, bits=bits, size=size)
    tensors = named(name, parts) | {"mlp.up_proj.weight": np.ones((128, 2), "f2")}
    assert_layer(write_folder(tmp_path, tensors, MLX | sizes), weights, name)


def test_an_mlx_layers_offsets_confirm_or_refute_the_default(tmp_path, rng):
    # A draft model's first projection takes two vectors of the model's width.
    parts, weights = centred_mlx(rng, 4, 64)
    write_folder(tmp_path, named("q_proj", parts), MLX | {"hidden_size": 64})
    assert_layer(tmp_path, weights, "q_proj")
    refused(write_layer(tmp_path, centred_mlx(rng, 8, 32)[0], MLX), "Add 'layer' with its 'bits'")


def test_an_unlisted_mlx_layer_may_have_another_mode(tmp_path, rng):
    packed, scales, weights = files.fp4(rng, (9, 64), 32)
    parts = {".weight": packed.view(np.uint32), ".scales": scales}
    assert_layer(write_layer(tmp_path, parts, MLX), weights)


@pytest.mark.parametrize(("writer", "zero"), [("0.4.2", 16), ("0.7.1", 0), (None, None)])
def test_gptqs_ambiguous_zero_point_needs_its_writers_name(tmp_path, rng, writer, zero):
    parts, config, weights = files.gptq(rng, symmetric=True)
    parts[".qzeros"][0, 0] |= 15
    if writer is None:
        refused(write_layer(tmp_path, parts, config), r"'layer\.weight': its qzeros hold 15")
    else:
        config["quantization_config"]["meta"] = {"quantizer": [f"auto_gptq:{writer}"]}
        weights[0, :32] += float(parts[".scales"][0, 0]) * (8 - zero)
        assert_layer(write_layer(tmp_path, parts, config), weights)


def test_a_stale_index_gives_way_to_one_whole_set_of_shards(tmp_path):
    write_folder(tmp_path, {"a": np.float32(1), "b": np.float32(2)}, {}, shards=2)
    places = {name: f"model-0000{i + 1}-of-00003.safetensors" for i, name in enumerate("abc")}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    assert {name: w.item() for name, w in load(tmp_path).items()} == {"a": 1, "b": 2}
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    refused(tmp_path, "shard model-00001-of-00003.safetensors: No such file")


@pytest.mark.parametrize("shards", [1, 2])
def test_a_model_with_a_peft_adapter_is_refused_until_that_has_its_own_folder(tmp_path, shards):
    write_folder(tmp_path, {"a": np.float32(1), "b": np.float32(2)}, {}, shards=shards)
    write_safetensors(tmp_path / "adapter_model.safetensors", {"a.lora_A.weight": np.ones(2, "f4")})
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    refused(tmp_path, "adapter_config.json says that a PEFT adapter")
    (own := tmp_path / "own").mkdir()
    for file in tmp_path.glob("adapter_*"):
        file.rename(own / file.name)
    assert list(load(tmp_path)) == ["a", "b"]
    assert list(load(own)) == ["a.lora_A.weight"]


def test_deepseek_v4_is_refused_by_name(tmp_path, rng):
    parts, config, _ = files.fp8(rng, dtype="float8_e8m0fnu")
    parts[".scale"] = parts.pop(".weight_scale_inv")
    refused(write_layer(tmp_path, parts, config), "'layer.scale' shows DeepSeek-V4's own layout")
