"""Writes small checkpoints of random codes, and works out the weights that they stand for."""

import json
import statistics

import gguf
import ml_dtypes
import numpy as np
import safetensors.numpy

from jax_gemv._weights.formats import FORMATS

GGUF_TYPES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
    *("TQ1_0", "TQ2_0", "MXFP4", "NVFP4"),
]
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)


def assert_same_bits(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes(), f"{got} is not {expected}"


def gguf_weights(data, kind):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[kind])


def gguf_blocks(rng, kind, shape):
    """Random bytes, without the blocks whose scales aren't finite or that float32 can't hold."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    count = np.prod(shape) // weights
    blocks = rng.integers(0, 256, (2 * count + 16, size), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = blocks[:, 0].clip(2, 250)
    if kind == "NVFP4":
        blocks[:, :4] = blocks[:, :4].clip(0, 254)
    finite = np.isfinite(gguf_weights(blocks, kind)).all(-1)
    return blocks[finite][:count].reshape(*shape[:-1], -1)


def write_gguf(path, tensors, metadata=None, **options):
    """`tensors` has `(data, type name)` by name."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in (metadata or {}).items():
        if isinstance(value, np.uint32):
            writer.add_uint32(key, int(value))
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_safetensors(path, tensors, metadata=None):
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(contiguous, path, metadata)
    return path


def write_folder(folder, tensors, config, shards=1):
    """The tensors are dealt out in turn, so that a layer's parts lie in different shards."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return folder
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        write_safetensors(folder / file, {k: v for k, v in tensors.items() if places[k] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def stream(codes, bits, dtype=np.int32):
    """Each row as one little-endian stream of bits, padded to whole words."""
    single = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    padding = -single.shape[-1] % (8 * np.dtype(dtype).itemsize)
    single = np.pad(single, [(0, 0)] * (single.ndim - 1) + [(0, padding)])
    return np.ascontiguousarray(np.packbits(single, axis=-1, bitorder="little")).view(dtype)


# Each of these returns a layer's tensors by their endings, the config, and the float64 weights.


def _factors(rng, shape, dtype):
    return (rng.standard_normal(shape) / 16).astype(dtype)


def _groups(rng, length, size, scattered=False):
    groups = np.arange(length, dtype=np.int32) // (length if size == -1 else size)
    return (rng.permutation(groups) if scattered else groups), groups[-1] + 1


def _config(method, **settings):
    return {"model_type": "llama", "quantization_config": {"quant_method": method, **settings}}


def gptq(rng, shape=(32, 128), bits=4, size=32, version=1, act_order=False, symmetric=False):
    columns, groups = _groups(rng, shape[1], size, act_order)
    codes, scales = rng.integers(0, 2**bits, shape), _factors(rng, (shape[0], groups), "f2")
    stored = rng.integers(0, 2**bits - (version == 1), scales.shape)  # All ones are ambiguous.
    if symmetric:
        stored[:] = 2 ** (bits - 1) - (version == 1)
    zeros = stored + (version == 1)
    parts = {".qweight": stream(codes, bits).T, ".qzeros": stream(stored.T, bits)}
    parts |= {".scales": scales.T, ".g_idx": columns}
    layout = {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    config = _config("gptq", bits=bits, group_size=size, desc_act=act_order, **layout)
    return parts, config, scales.astype(float)[:, columns] * (codes - zeros[:, columns])


def awq(rng, shape=(32, 128), size=32):
    def pack(values):
        octets = values.T.reshape(values.shape[1], -1, 8)
        return stream(octets[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(len(octets), -1), 4)

    columns, groups = _groups(rng, shape[1], size)
    codes, scales = rng.integers(0, 16, shape), _factors(rng, (shape[0], groups), "f2")
    zeros = rng.integers(0, 16, scales.shape)
    parts = {".qweight": pack(codes), ".qzeros": pack(zeros), ".scales": scales.T}
    config = _config("awq", bits=4, group_size=size, version="GEMM", zero_point=True)
    return parts, config, scales.astype(float)[:, columns] * (codes - zeros[:, columns])


def compressed_config(layout, *schemes):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": s} for i, s in enumerate(schemes)}
    return _config("compressed-tensors", format=layout, config_groups=groups)


def compressed(
    rng,
    shape=(20, 128),
    bits=4,
    size=32,
    symmetric=True,
    act_order=False,
    dtype="bfloat16",
    packed=True,
):
    columns, groups = _groups(rng, shape[-1], size, act_order)
    half = 2 ** (bits - 1)
    codes, scales = rng.integers(-half, half, shape), _factors(rng, (*shape[:-1], groups), dtype)
    zeros = rng.integers(-half, half, scales.shape) * (not symmetric)
    parts = {".weight": codes.astype(np.int8), ".weight_zero_point": zeros.astype(np.int8)}
    if packed:
        parts = {".weight_packed": stream(codes + half, bits), ".weight_shape": np.array(shape)}
        parts[".weight_zero_point"] = stream(zeros.swapaxes(-1, -2) + half, bits).swapaxes(-1, -2)
    if symmetric:
        del parts[".weight_zero_point"]
    parts |= {".weight_scale": scales} | ({".weight_g_idx": columns} if act_order else {})
    scheme = {"type": "int", "num_bits": bits, "symmetric": symmetric, "group_size": size}
    config = compressed_config("pack-quantized" if packed else "int-quantized", scheme)
    return parts, config, scales.astype(float)[..., columns] * (codes - zeros[..., columns])


def _float8(rng, shape):
    return (64 * rng.standard_normal(shape)).astype(ml_dtypes.float8_e4m3fn)


def fp8(rng, shape=(40, 160), block=(16, 64), dtype="float32"):
    (rows, height), (columns, width) = map(_groups, [rng] * 2, shape[-2:], block)
    codes, scales = _float8(rng, shape), abs(_factors(rng, (*shape[:-2], height, width), "f4"))
    scales = scales.astype(dtype)
    weights = codes.astype(float) * scales.astype(float)[..., rows, :][..., columns]
    config = _config("fp8", weight_block_size=list(block))
    return {".weight": codes, ".weight_scale_inv": scales}, config, weights


def fp4(rng, shape, size):
    """E2M1 codes, a byte for each group (E8M0 for 32 weights, E4M3 for 16), and the weights."""
    codes, groups = rng.integers(0, 16, shape), (*shape[:-1], shape[-1] // size)
    scales = rng.integers(115, 127, groups, np.uint8)
    values = scales.view("float8_e8m0fnu" if size == 32 else "float8_e4m3fn").astype(float)
    return stream(codes, 4, np.uint8), scales, E2M1[codes] * np.repeat(values, size, -1)


def mxfp4(rng, shape=(3, 5, 96)):
    packed, scales, weights = fp4(rng, shape, 32)
    parts = {"_blocks": packed.reshape(*scales.shape, 16), "_scales": scales}
    return parts, _config("mxfp4"), weights


def mlx(rng, shape=(12, 128), bits=4, size=64, dtype="float16"):
    columns, groups = _groups(rng, shape[-1], size)
    codes = rng.integers(0, 2**bits, shape)
    scales, biases = _factors(rng, (2, *shape[:-1], groups), dtype)
    parts = {".weight": stream(codes, bits, np.uint32), ".scales": scales, ".biases": biases}
    weights = scales.astype(float)[..., columns] * codes + biases.astype(float)[..., columns]
    return parts, {"quantization": {"group_size": size, "bits": bits}}, weights


def modelopt(rng, shape=(9, 48)):
    """Its factor is a power of two, so that the weights are rounded only once."""
    packed, scales, weights = fp4(rng, shape, 16)
    parts = {".weight": packed, ".weight_scale": scales.view("float8_e4m3fn")}
    parts[".weight_scale_2"] = np.float32(2**-9)
    return parts, _config("modelopt", quant_algo="NVFP4"), weights * 2**-9


def autoround(rng, packing="auto_round:auto_gptq", bits=4, size=32):
    if "awq" in packing:
        parts, _, weights = awq(rng, size=size)
    else:
        version = 1 if packing.endswith("auto_gptq") else 2
        parts, _, weights = gptq(rng, bits=bits, size=size, version=version)
        del parts[".g_idx"]
    settings = {"bits": bits, "group_size": size, "data_type": "int", "packing_format": packing}
    settings["extra_config"] = {"lm_head": {"bits": 16, "data_type": "float"}}
    return parts, _config("auto-round", **settings), weights


def nf4_values():
    """As the QLoRA paper defines them, which bitsandbytes' table is within 2e-7 of."""
    top = np.linspace(0.9677083, 0.5, 9)[:-1]
    bottom = 1 - np.linspace(0.9677083, 0.5, 8)[:-1]
    values = np.sort([*map(statistics.NormalDist().inv_cdf, [*top, *bottom]), 0])
    return values / values.max()


BITSANDBYTES = {
    "nf4": np.float32(FORMATS["nf4"].table),
    "fp4": np.float32(np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12),
}


def bitsandbytes(rng, shape=(20, 128), kind="nf4", nested=True, block=64):
    codes, blocks = rng.integers(0, 16, np.prod(shape)), -(-np.prod(shape) // block)
    padded = np.pad(codes, (0, len(codes) % 2))
    parts = {".weight": (padded[0::2] << 4 | padded[1::2]).astype(np.uint8)[:, None]}
    parts[".weight.absmax"] = scales = rng.random(blocks, np.float32)
    state = {"quant_type": kind, "blocksize": block, "dtype": "bfloat16", "shape": list(shape)}
    if nested:
        picks, table = rng.integers(0, 256, blocks, np.uint8), _factors(rng, 256, "f4")
        outer = rng.random(-(-blocks // 16), np.float32)
        scales = table[picks] * outer.repeat(16)[:blocks] + np.float32(0.3)
        parts |= {".weight.absmax": picks, ".weight.nested_absmax": outer}
        parts[".weight.nested_quant_map"] = table
        state |= {"nested_blocksize": 16, "nested_dtype": "float32", "nested_offset": 0.3}
    parts[".weight.quant_map"] = values = BITSANDBYTES[kind]
    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    parts[f".weight.quant_state.bitsandbytes__{kind}"] = text
    weights = values.astype(float)[codes] * scales.repeat(block)[: len(codes)]
    return parts, _config("bitsandbytes", load_in_4bit=True), weights.reshape(shape)


def write_layer(folder, parts, config, shards=1):
    tensors = {f"layer{ending}": part for ending, part in parts.items()}
    return write_folder(folder, tensors | {"layer.bias": np.ones(3, "f2")}, config, shards)
