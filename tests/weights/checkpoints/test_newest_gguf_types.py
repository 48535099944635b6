"""GGUF's types 41 to 43, which the `gguf` package can't write."""

import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_gemv import load

SHAPE = (2, 5, 256)


def written(path, number, data, shape=SHAPE):
    """The tensor "w", and after it a float "w.bias"."""

    def record(name, shape, number, offset):
        sizes = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, offset)
        return struct.pack("<Q", len(name)) + name + sizes

    def padded(part):
        return part + bytes(-len(part) % 32)

    data = padded(data.tobytes())
    header = b"GGUF" + struct.pack("<IQQ", 3, 2, 0) + record(b"w", shape, number, 0)
    path.write_bytes(padded(header + record(b"w.bias", (1,), 0, len(data))) + data + bytes(4))
    return path


def blocks(rng, bits, values):
    """16 bytes of codes, the first in the lowest bits, after an f16 scale."""
    codes = rng.integers(0, 256, (np.prod(SHAPE) * bits // 128, 16), np.uint8)
    scales = rng.standard_normal((len(codes), 1)).astype(np.float16)
    fields = codes[..., None] >> np.arange(0, 8, bits) & 2**bits - 1
    weights = np.array(values, float)[fields].reshape(len(codes), -1) * scales
    return np.hstack([scales.view(np.uint8), codes]), weights.reshape(SHAPE)


def float8(rng):
    codes = rng.standard_normal(SHAPE).astype(ml_dtypes.float8_e4m3fn)
    return codes.view(np.uint8), codes.astype(float)


TYPES = {
    41: ("q1_0", lambda rng: blocks(rng, 1, [-1, 1])),
    42: ("q2_0", lambda rng: blocks(rng, 2, [-1, 0, 1, 2])),
    43: ("float8_e4m3fn", float8),
}


@pytest.mark.parametrize("number", TYPES)
def test_they_load_exactly_and_near_their_size(tmp_path, rng, number):
    format, make = TYPES[number]
    data, weights = make(rng)
    q = load(written(tmp_path / "w.gguf", number, data))["w"]
    assert q.format == format and q.nbytes <= 1.12 * data.nbytes
    np.testing.assert_array_equal(q.dequantize(), weights)


@pytest.mark.parametrize(("number", "weights", "size"), [(42, 128, 34), (43, 32, 33)])
def test_a_forks_type_of_the_same_number_is_refused(tmp_path, number, weights, size):
    data = np.zeros(np.prod(SHAPE) // weights * size, np.uint8)
    with pytest.raises(
        ValueError, match=f"'w': .* from a fork that has another type number {number}"
    ):
        load(written(tmp_path / "w.gguf", number, data))


@given(st.sampled_from(list(TYPES)), st.integers(4, 999), st.integers(0, 255), st.booleans())
def test_a_changed_or_cut_file_loads_or_is_named(tmp_path, number, place, byte, cuts):
    path = written(tmp_path / "w.gguf", number, TYPES[number][1](np.random.default_rng(0))[0])
    data = path.read_bytes()
    place %= len(data)
    path.write_bytes(data[:place] + (b"" if cuts else bytes([byte]) + data[place + 1 :]))
    try:
        loaded = load(path)
    except ValueError as error:
        assert str(error).startswith(f"Can't load {path}: ")
    else:
        matrices = [w for w in loaded.values() if hasattr(w, "codes")]
        assert not cuts and all(np.isfinite(q.dequantize()).all() for q in matrices)
