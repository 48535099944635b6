"""What a GGUF file says of a layer outside of its weight is applied or refused; and its limits."""

import os
import struct

import gguf
import jax
import numpy as np
import oracle
import pytest
from checkpoint_files import gguf_blocks, gguf_weights, write_gguf

from jax_gemv import QuantizedMatrix, load, matvec

EPS = np.finfo(np.float32).eps


def layer(path, rng, kind, shape=(4, 256), metadata=None, **beside):
    w = oracle.normal(rng, shape)
    if kind in ("Q8_0", "Q4_1", "MXFP4"):
        data = gguf.quants.quantize(w, gguf.GGMLQuantizationType[kind])
    else:
        data = w if kind == "F32" else gguf_blocks(rng, kind, shape)
    tensors = {f"blk.0.up.{name}": (np.float32(value), "F32") for name, value in beside.items()}
    write_gguf(path, {"blk.0.up.weight": (data, kind)} | tensors, metadata)
    return gguf_weights(data, kind).astype(float)


@pytest.mark.filterwarnings("ignore:jax_gemv.load")
@pytest.mark.parametrize(
    ("kind", "factors"),
    [("NVFP4", [1e-3]), *((k, [0.3, -7, 1e-3]) for k in ("NVFP4", "Q4_K", "Q4_1", "MXFP4", "F32"))],
)
def test_a_factor_is_folded_into_its_matrices_and_loses_its_name(cpu, tmp_path, rng, kind, factors):
    w = layer(tmp_path / "m", rng, kind, (3, 4, 256), scale=factors, input_scale=[2], bias=[1] * 4)
    loaded, expected = load(tmp_path / "m"), w * np.float32(factors)[:, None, None]
    assert [name.split(".")[-1] for name in loaded] == ["weight", "input_scale", "bias"]
    q, x = loaded["blk.0.up.weight"], oracle.normal(rng, 256)
    # The scale and the offset are each rounded once more, and may cancel within a row.
    largest = np.abs(expected).max(-1)
    got = q if kind == "F32" else jax.jit(QuantizedMatrix.dequantize)(q)
    assert (np.abs(got - expected) <= 4 * EPS * largest[..., None]).all()
    bound = largest * np.abs(x).max() * 256
    oracle.assert_within_bound(cpu.on_kernels(matvec, q, x), expected @ x, bound)


def test_a_routers_scale_for_each_input_is_a_parameter_of_its_own(tmp_path, rng):
    w = layer(tmp_path / "m", rng, "F32", scale=np.arange(256))
    loaded = load(tmp_path / "m")
    assert (loaded["blk.0.up.weight"] == w).all() and loaded["blk.0.up.scale"].shape == (256,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"prism.hadamard.block_size": 256}}, r"'prism\.hadamard\.block_size'"),
        ({"signs": np.ones(256)}, r"'blk\.0\.up\.signs' lies beside"),
        ({"scale": np.ones(256)}, r"'blk\.0\.up\.scale' lies beside"),
        ({"scale": [np.nan]}, r"'blk\.0\.up\.scale'"),
    ],
)
def test_what_cant_be_applied_is_refused_by_name(tmp_path, rng, options, message):
    layer(path := tmp_path / "m", rng, "Q8_0", **options)
    with pytest.raises(ValueError, match=message):
        load(path)
    with pytest.raises(ValueError, match=message):
        QuantizedMatrix.from_gguf(gguf.GGUFReader(path).tensors[0])


def test_a_factor_is_found_in_another_part(tmp_path, rng):
    data = gguf_blocks(rng, "NVFP4", (2, 64))
    tensors = {"w.weight": (data, "NVFP4"), "w.scale": (np.float32([0.25]), "F32")}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    first = min(tmp_path.iterdir())
    assert (load(first)["w.weight"].dequantize() == gguf_weights(data, "NVFP4") / 4).all()
    tensor = gguf.GGUFReader(first).tensors[0]
    with pytest.raises(ValueError, match=r"multiplied by the tensor 'w\.scale'. Use jax_gemv.load"):
        QuantizedMatrix.from_gguf(tensor)
    with pytest.raises(ValueError, match="its file isn't there to tell"):
        QuantizedMatrix.from_gguf(tensor._replace(data=np.array(tensor.data)))


def header(tensors=0, keys=1, *values):
    """Each of `values` is a layout and its numbers, and follows the key "k"."""
    fields = [struct.pack(f"<{layout}", *numbers) for layout, *numbers in values]
    return b"GGUF" + struct.pack("<IQQQ", 3, tensors, keys, 1) + b"k" + b"".join(fields)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (header(0, 1, ("IIQ", 9, 8, 2**26)), "67108864 array values, but the limit is 4194304"),
        (header(0, 1, ("IIQ", 9, 0, 2**23)), "8388608 array values"),
        (header(0, 1, ("IIQ", 9, 9, 2**17)), "65537 arrays, but the limit is 65536"),
        (header(0, 1, ("IQ", 8, 2**28)), "bytes, but the limit is 268435456"),
        (header(0, 1, ("IIQQ", 9, 8, 1, 2**28)), "bytes, but the limit is 268435456"),
        (header(0, 2**24), "16777216 keys, but the limit is 65536"),
        (header(2**24, 0), "16777216 tensors, but the limit is 65536"),
    ],
    ids=["strings", "numbers", "arrays", "string", "token", "keys", "tensors"],
)
def test_a_count_beyond_its_limit_is_refused_though_the_file_is_as_long(tmp_path, start, message):
    (path := tmp_path / "m").write_bytes(start)
    os.truncate(path, 2**30)  # It is sparse.
    with pytest.raises(ValueError, match=message):
        load(path)
