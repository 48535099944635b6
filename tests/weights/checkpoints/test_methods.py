"""`load` on the layers of each method that quantizes Hugging Face folders."""

import json

import checkpoint_files as files
import jax
import numpy as np
import oracle
import pytest
from checkpoint_files import write_layer
from hypothesis import given
from hypothesis import strategies as st

from jax_gemv import QuantizedMatrix, load, matvec
from jax_gemv._weights import codes, formats
from jax_gemv._weights.checkpoints import assembly, bits

pytestmark = pytest.mark.filterwarnings("error:jax_gemv.load")


@pytest.fixture
def check(tmp_path, monkeypatch):
    """A loaded layer must have the float64 weights, rounded once. A zero may change sign."""
    monkeypatch.setattr(assembly, "PIECE_WEIGHTS", 1)

    def check(parts, config, weights, format):
        loaded = load(write_layer(tmp_path, parts, config, shards=2))
        assert set(loaded) == {"layer.weight", "layer.bias"} and loaded.metadata == config
        q = loaded["layer.weight"]
        assert q.format == format if format else isinstance(q, jax.Array)
        got = jax.jit(QuantizedMatrix.dequantize)(q) if format else q
        np.testing.assert_array_equal(got, weights.astype(np.float32), strict=True)
        return q

    return check


@given(st.integers(1, 8), st.integers(1, 70), st.integers(0, 99))
def test_a_stream_of_bits_is_read_at_any_width_and_length(width, length, seed):
    expected = np.random.default_rng(seed).integers(0, 2**width, (3, length))
    got = bits.in_order(files.stream(expected, width), width)
    np.testing.assert_array_equal(got[:, :length], expected)


@pytest.mark.parametrize("width", range(2, 9))
def test_planes_are_those_of_the_stored_format(rng, width):
    format, values = formats.FORMATS[f"uint{width}"], rng.integers(0, 2**width, (3, 96), np.uint8)
    np.testing.assert_equal(bits.planes(values, format.packing), codes.pack(values, format))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("width", [2, 3, 4, 8])
def test_gptq(check, rng, width, version):
    assert check(*files.gptq(rng, bits=width, version=version), f"uint{width}").group_size == 32


@pytest.mark.parametrize("width", [2, 4, 8])
def test_a_zero_point_of_0_survives_gptqmodels_first_version(check, rng, width):
    parts, config, weights = files.gptq(rng, (256, 256), bits=width, version=2)
    assert (parts[".qzeros"].view(np.uint8).astype(int) % 2**width == 0).any()
    ones = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[width]
    parts[".qzeros"] = parts[".qzeros"] - np.int32(ones)
    meta = {"quantizer": ["gptqmodel:2.2.0"]}
    config["quantization_config"] |= {"checkpoint_format": "gptq", "meta": meta}
    check(parts, config, weights, f"uint{width}")


@pytest.mark.parametrize(("width", "version"), [(4, 1), (4, 2), (8, 1)])
def test_symmetric_gptq_needs_no_offsets(check, rng, width, version):
    q = check(*files.gptq(rng, bits=width, version=version, symmetric=True), f"int{width}")
    assert q.scales.dtype == np.float16


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(("length", "size"), [(256, 128), (192, 128), (96, -1), (96, 128)])
def test_gptq_with_act_order_and_a_short_last_group(cpu, check, rng, length, size, act_order):
    parts, config, weights = files.gptq(rng, (24, length), size=size, act_order=act_order)
    q, x = check(parts, config, weights, "uint4"), oracle.normal(rng, length)
    assert q.group_size == (128 if length > 128 else None)
    largest = np.full(24, 32 * np.abs(parts[".scales"]).max() * np.abs(x).max() * length, float)
    oracle.assert_within_bound(cpu.on_kernels(matvec, q, x), oracle.matvec(weights, x), largest)


def test_gptq_without_g_idx_has_the_configs_groups(check, rng):
    parts, config, weights = files.gptq(rng, (32, 192), size=128)
    del parts[".g_idx"]
    check(parts, config, weights, "uint4")
    config["quantization_config"]["group_size"] = 64
    with pytest.raises(ValueError, match=r"'layer\.scales' is float16\[2, 32\].* shape \[3, 32\]"):
        check(parts, config, weights, "uint4")


def test_a_gptq_layer_may_have_bits_of_its_own_if_the_config_allows_it(check, rng):
    parts, config, weights = files.gptq(rng, bits=8)
    config["quantization_config"]["bits"] = 4
    with pytest.raises(ValueError, match=r"'layer\.qzeros' is int32\[4, 8\]"):
        check(parts, config, weights, "uint8")
    config["quantization_config"]["dynamic"] = {"+:layer": {"bits": 8}}
    check(parts, config, weights, "uint8")


def test_groups_that_no_format_has_give_an_exact_array_and_a_warning(check, rng):
    with pytest.warns(UserWarning, match="groups of 16"):
        check(*files.gptq(rng, size=16, act_order=True), None)
    parts, config, weights = files.gptq(rng, symmetric=True)
    parts[".g_idx"][0] = 1
    weights[:, 0] = weights[:, 0] / parts[".scales"][0] * parts[".scales"][1]
    with pytest.warns(UserWarning, match="unequal sizes"):
        check(parts, config, weights, None)


@pytest.mark.parametrize(("length", "size"), [(128, 32), (192, 128), (40, -1)])
def test_awq(check, rng, length, size):
    check(*files.awq(rng, (24, length), size), "uint4")


@pytest.mark.parametrize(
    ("method", "file", "settings"),
    [
        (files.gptq, "quantize_config.json", {"bits": 4, "group_size": 32}),
        (files.awq, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_older_folders_have_the_settings_in_a_file_apart(
    check, tmp_path, rng, method, file, settings
):
    parts, _, weights = method(rng)
    (tmp_path / file).write_text(json.dumps(settings))
    check(parts, {"model_type": "llama"}, weights, "uint4")


def test_the_settings_may_be_those_of_the_text_model(check, rng):
    parts, config, weights = files.awq(rng)
    check(parts, {"text_config": config}, weights, "uint4")


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({}, "int4"),
        ({"bits": 8, "size": -1, "shape": (20, 50)}, "int8"),
        ({"bits": 3}, "uint3"),
        ({"act_order": True}, "int4"),
        ({"symmetric": False}, "uint4"),
        ({"symmetric": False, "bits": 6, "shape": (3, 5, 64)}, "uint6"),
        ({"symmetric": False, "dtype": "float32"}, "int8"),
        ({"packed": False, "bits": 8, "size": -1}, "int8"),
        ({"packed": False, "bits": 8, "symmetric": False}, "uint8"),
    ],
    ids=str,
)
def test_compressed_tensors_integers(check, rng, options, format):
    check(*files.compressed(rng, **options), format)


def test_zero_points_that_an_offset_would_round_give_an_exact_array(check, rng):
    with pytest.warns(UserWarning, match="8-bit zero points with float32 scales"):
        check(*files.compressed(rng, bits=8, symmetric=False, dtype="float32"), None)


def test_a_layers_shapes_pick_among_compressed_tensors_schemes(check, rng):
    parts, _, weights = files.compressed(rng, (8, 192), bits=8, size=128)
    schemes = [{"num_bits": b, "group_size": g} for b, g in [(4, 128), (8, 32), (8, 128), (8, 96)]]
    check(parts, files.compressed_config("mixed-precision", *schemes[:3]), weights, "int8")
    with pytest.raises(ValueError, match="several of the config's schemes fit"):
        check(parts, files.compressed_config("mixed-precision", *schemes), weights, "int8")


@pytest.mark.parametrize("block", [(16, 64), (1, -1), (-1, -1)], ids=["block", "row", "matrix"])
def test_compressed_tensors_fp8(check, rng, block):
    parts, _, weights = files.fp8(rng, block=block)
    scales = parts.pop(".weight_scale_inv")
    parts[".weight_scale"] = scales.ravel() if scales.size == 1 else scales
    scheme = {"type": "float", "num_bits": 8, "block_structure": None if -1 in block else [16, 64]}
    check(parts, files.compressed_config("float-quantized", scheme), weights, "float8_e4m3fn")


def test_compressed_tensors_fp4(check, tmp_path, rng):
    def config(name, size):
        scheme = {"type": "float", "num_bits": 4, "group_size": size}
        return files.compressed_config(f"{name}-pack-quantized", scheme)

    packed, scales, weights = files.fp4(rng, (9, 64), 32)
    check(
        {".weight_packed": packed, ".weight_scale": scales}, config("mxfp4", 32), weights, "mxfp4"
    )
    packed, scales, weights = files.fp4(rng, (9, 48), 16)
    parts = {".weight_packed": packed, ".weight_scale": scales.view("float8_e4m3fn")}
    check(
        parts | {".weight_global_scale": np.float32([4])}, config("nvfp4", 16), weights / 4, "nvfp4"
    )
    # The library divides each scale. Here the reciprocal is rounded, and then that scale.
    q = load(
        write_layer(
            tmp_path, parts | {".weight_global_scale": np.float32([7])}, config("nvfp4", 16), 2
        )
    )["layer.weight"]
    assert q.format == "nvfp4"
    np.testing.assert_allclose(q.dequantize(), weights / 7, rtol=1.5 * np.finfo(np.float32).eps)


@pytest.mark.parametrize(
    ("shape", "block", "dtype"),
    [
        ((256, 256), (128, 128), "float32"),
        ((130, 200), (128, 128), "bfloat16"),
        ((2, 20, 64), (16, 32), "float8_e8m0fnu"),
    ],
)
def test_block_fp8(check, rng, shape, block, dtype):
    check(*files.fp8(rng, shape, block, dtype), "float8_e4m3fn")


def test_fp8_experts_whose_names_have_no_weight(check, rng):
    parts, config, weights = files.fp8(rng, (2, 20, 128))
    parts = {ending.removeprefix(".weight"): part for ending, part in parts.items()}
    check(parts, config, weights, "float8_e4m3fn")


def test_mxfp4(check, rng):
    check(*files.mxfp4(rng), "mxfp4")


@pytest.mark.parametrize("width", [2, 3, 4, 5, 6, 8])
def test_mlx(check, rng, width):
    q = check(*files.mlx(rng, (2, 6, 128), width), f"uint{width}")
    assert q.scales.dtype == np.float16 and q.group_size == 64


def test_an_mlx_layer_has_its_own_settings(check, rng):
    parts, config, weights = files.mlx(rng, bits=8, size=32, dtype="bfloat16")
    config["quantization"] = {"bits": 4, "group_size": 64, "layer": config["quantization"]}
    check(parts, config, weights, "uint8")


@pytest.mark.parametrize(("mode", "size"), [("mxfp4", 32), ("nvfp4", 16)])
def test_mlx_fp4(check, rng, mode, size):
    packed, scales, weights = files.fp4(rng, (9, 64), size)
    config = {"quantization": {"mode": mode, "bits": 4, "group_size": size}}
    check({".weight": packed.view(np.uint32), ".scales": scales}, config, weights, mode)


def test_mlx_fp8(check, rng):
    parts, _, weights = files.fp8(rng, (9, 64), (1, 32), "float8_e8m0fnu")
    packed, scales = parts[".weight"].view(np.uint32), parts[".weight_scale_inv"].view(np.uint8)
    config = {"quantization": {"mode": "mxfp8", "bits": 8, "group_size": 32}}
    check({".weight": packed, ".scales": scales}, config, weights, "float8_e4m3fn")


@pytest.mark.parametrize("own", [{"bits": 6}, {"bits": 6, "group_size": None}, {"group_size": 32}])
def test_an_mlx_layers_entry_may_leave_out_its_bits_or_its_group_size(check, rng, own):
    parts, _, weights = files.mlx(rng, bits=6, size=32)
    check(parts, {"quantization": {"bits": 4, "group_size": 64, "layer": own}}, weights, "uint6")


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("width", "length"), [(3, 256), (3, 100), (5, 64)])
def test_older_compressed_tensors_split_no_code_between_words(check, rng, width, length, symmetric):
    def repacked(words, count):
        single = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, bitorder="little")
        used = 32 // width * width
        single = np.pad(single[:, : count * width], [(0, 0), (0, -(count * width) % used)])
        single = np.pad(single.reshape(len(words), -1, used), [(0, 0), (0, 0), (0, 32 - used)])
        return np.packbits(single, -1, bitorder="little").view(np.int32)[..., 0]

    parts, config, weights = files.compressed(rng, (40, length), width, -1, symmetric)
    check(parts, config, weights, f"uint{width}")
    parts[".weight_packed"] = repacked(parts[".weight_packed"], length)
    if not symmetric:
        parts[".weight_zero_point"] = repacked(parts[".weight_zero_point"].T, 40).T
    check(parts, config, weights, f"uint{width}")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("kind", "format"), [("nf4", "nf4"), ("fp4", "bnb_fp4")])
@pytest.mark.parametrize(("shape", "size"), [((20, 128), 64), ((21, 96), 32), ((2, 9, 64), 64)])
def test_bitsandbytes(check, rng, shape, size, kind, format, nested):
    assert check(*files.bitsandbytes(rng, shape, kind, nested), format).group_size == size


def test_nf4s_table_holds_the_quantiles_of_a_normal_distribution():
    np.testing.assert_allclose(formats.FORMATS["nf4"].table, files.nf4_values(), atol=3e-7)


def test_bitsandbytes_codes_may_be_stored_as_floats(check, rng):
    parts, config, weights = files.bitsandbytes(rng)
    parts[".weight"] = parts[".weight"].reshape(-1, 2).view("bfloat16")
    check(parts, config, weights, "nf4")


def test_bitsandbytes_blocks_that_cut_rows_anywhere_give_an_exact_array(check, rng):
    with pytest.warns(UserWarning, match="blocks of 64 on rows of 75"):
        check(*files.bitsandbytes(rng, (19, 75)), None)


def test_modelopts_nvfp4(check, tmp_path, rng):
    parts, config, weights = files.modelopt(rng)
    check(parts, config, weights, "nvfp4")
    older = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(older))
    check(parts, {"model_type": "llama"}, weights, "nvfp4")
    check(parts, {"quantization_config": {"producer": older["producer"]}}, weights, "nvfp4")


@pytest.mark.parametrize(
    ("algorithm", "block", "shape"),
    [
        ("FP8", (-1, -1), ()),
        ("FP8_PER_CHANNEL_PER_TOKEN", (1, -1), -1),
        ("FP8_PB_WO", (32, 32), (2, 1, 5, 1)),
    ],
)
def test_modelopts_fp8_in_a_mixed_model(check, rng, algorithm, block, shape):
    parts, _, weights = files.fp8(rng, (64, 160), block)
    parts[".weight_scale"] = parts.pop(".weight_scale_inv").reshape(shape)
    layers = {"layer": {"quant_algo": algorithm, "group_size": 32}}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    config = {"quantization_config": settings | {"quantized_layers": layers}}
    check(parts, config, weights, "float8_e4m3fn")


@pytest.mark.parametrize("packing", ["auto_round:auto_gptq", "auto_round", "auto_round:auto_awq"])
def test_autoround(check, rng, packing):
    check(*files.autoround(rng, packing), "uint4")


@pytest.mark.parametrize("key", ["layer", ".*lay.*"])
def test_an_autoround_layer_may_have_a_scheme_of_its_own(check, rng, key):
    parts, config, weights = files.autoround(rng, bits=8, size=64)
    config["quantization_config"] |= {"bits": 4, "group_size": 32}
    with pytest.raises(ValueError, match="fit 0 of the config's schemes"):
        check(parts, config, weights, "uint8")
    config["quantization_config"]["extra_config"][key] = {"bits": 8, "group_size": 64}
    check(parts, config, weights, "uint8")
