"""`load` and `from_gguf` on GGUF files, against the `gguf` package."""

import types

import gguf
import jax
import numpy as np
import pytest
from checkpoint_files import GGUF_TYPES, assert_same_bits, gguf_blocks, gguf_weights, write_gguf
from gguf.scripts.gguf_convert_endian import byteswap_tensors
from oracle import bf16, f32, normal

from jax_gemv import QuantizedMatrix, load, matvec
from jax_gemv._weights.checkpoints import assembly


def read_back(folder, data, kind, **options):
    path = write_gguf(folder / "model.gguf", {"weight": (data, kind)}, **options)
    return gguf.GGUFReader(path).tensors[0]


@pytest.mark.parametrize("shape", [(5, 96), (2, 3, 32)], ids=str)
@pytest.mark.parametrize(
    ("kind", "format"), [("Q8_0", "int8"), ("Q4_0", "int4"), ("Q4_1", "uint4")]
)
def test_no_weight_changes(tmp_path, rng, kind, format, shape):
    w = normal(rng, shape)
    w[0] *= 1e-5  # These rows' scales are subnormal in f16.
    tensor = read_back(tmp_path, gguf.quants.quantize(w, gguf.GGMLQuantizationType[kind]), kind)
    q = QuantizedMatrix.from_gguf(tensor)
    assert (q.format, q.group_size, q.scales.dtype) == (format, 32, np.float16)
    expected = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
    np.testing.assert_array_equal(q.dequantize(), expected, strict=True)


BLOCK = "336699ccff225588bbee114477aadd"


@pytest.mark.parametrize(("scale", "order"), [("0038", "LITTLE"), ("3800", "BIG")])
def test_nibbles_are_read_in_ggufs_order(backend, tmp_path, scale, order):
    block = np.frombuffer(bytes.fromhex(scale + "00" + BLOCK), np.uint8)[None]
    q = QuantizedMatrix.from_gguf(
        read_back(tmp_path, block, "Q4_0", endianess=gguf.GGUFEndian[order])
    )
    for got in backend.every_plan(matvec, q, np.arange(32, dtype=f32)):
        assert got.tolist() == [-24]


def test_another_type_is_named_with_those_supported(tmp_path):
    data = np.zeros((1, 292), np.uint8)
    with pytest.raises(
        ValueError, match=r"'weight': its GGUF type, Q8_K, isn't .* Q8_0, Q4_0, Q4_1"
    ):
        QuantizedMatrix.from_gguf(read_back(tmp_path, data, "Q8_K"))
    with pytest.raises(ValueError, match=r"F32 of shape \(2, 32\), not a quantized matrix"):
        QuantizedMatrix.from_gguf(read_back(tmp_path, np.ones((2, 32), f32), "F32"))
    with pytest.raises(TypeError, match="not str"):
        QuantizedMatrix.from_gguf("model.gguf")


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_every_type_gives_the_packages_weights_bit_for_bit(tmp_path, rng, monkeypatch, kind):
    monkeypatch.setattr(assembly, "PIECE_WEIGHTS", 4096)  # Pieces then span a stack's matrices.
    data = gguf_blocks(rng, kind, (3, 13, 512))
    tensor = read_back(tmp_path, data, kind)
    for q in load(tmp_path / "model.gguf")["weight"], QuantizedMatrix.from_gguf(tensor):
        assert q.format == {"Q8_0": "int8", "Q4_0": "int4", "Q4_1": "uint4"}.get(kind, kind.lower())
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(q))
        assert_same_bits(jax.jit(QuantizedMatrix.dequantize)(q), gguf_weights(data, kind))
    bits, in_file = (8 * size / (3 * 13 * 512) for size in (q.nbytes, data.nbytes))
    widened = kind.startswith(("IQ1", "IQ2", "IQ3", "TQ"))
    assert bits <= (4.7 if widened else 3.2 if kind == "Q2_K" else in_file + 0.13)


@pytest.mark.parametrize("kind", ["Q5_0", "Q5_1", "IQ4_NL", "MXFP4"])
def test_rows_of_an_odd_number_of_blocks(tmp_path, rng, kind):
    data = gguf_blocks(rng, kind, (5, 96))
    q = QuantizedMatrix.from_gguf(read_back(tmp_path, data, kind))
    assert_same_bits(jax.jit(QuantizedMatrix.dequantize)(q), gguf_weights(data, kind))


@pytest.mark.parametrize("kind", list(byteswap_tensors), ids=lambda kind: kind.name)
def test_big_endian_blocks_as_the_packages_converter_swaps_them(tmp_path, rng, kind):
    data = gguf_blocks(rng, kind.name, (2, 256))
    little = QuantizedMatrix.from_gguf(read_back(tmp_path, data, kind.name))
    swapped = types.SimpleNamespace(data=data.flatten())
    for start in range(0, data.size, gguf.GGML_QUANT_SIZES[kind][1]):
        byteswap_tensors[kind](swapped, start)
    read_back(tmp_path, swapped.data.reshape(data.shape), kind.name, endianess=gguf.GGUFEndian.BIG)
    big = load(tmp_path / "model.gguf")["weight"]
    jax.tree.map(assert_same_bits, big, little)


METADATA = {
    "a.number": 7,
    "a.float": 0.5,
    "a.flag": True,
    "a.text": "größer",
    "some.numbers": [3, -1, 2],
    "some.texts": ["a", "", "Ġb"],
    "some.lists": [[1, 2], [3]],
}


@pytest.mark.parametrize("order", list(gguf.GGUFEndian), ids=lambda order: order.name)
def test_dense_tensors_and_metadata_keep_their_values(tmp_path, rng, order):
    dtypes = {
        "F32": f32,
        "F16": "f2",
        "F64": "f8",
        "I8": "i1",
        "I16": "i2",
        "I32": "i4",
        "I64": "i8",
    }
    arrays = {kind: (50 * rng.random((2, 3, 5))).astype(dtype) for kind, dtype in dtypes.items()}
    arrays["BF16"], arrays["I64"] = normal(rng, (4, 6), bf16), arrays["I64"] << 40
    tensors = {kind: (array, kind) for kind, array in arrays.items()}
    tensors["BF16"] = arrays["BF16"].view(np.uint16), "BF16"
    loaded = load(str(write_gguf(tmp_path / "any name", tensors, METADATA, endianess=order)))
    assert list(loaded) == list(arrays)
    for kind, array in arrays.items():
        assert_same_bits(loaded[kind], array)
    assert loaded.metadata == {"general.architecture": "llama"} | METADATA


def test_a_quantized_vector_becomes_an_array(tmp_path, rng):
    data = gguf_blocks(rng, "Q8_0", (64,))
    loaded = load(write_gguf(tmp_path / "model.gguf", {"bias": (data, "Q8_0")}))
    assert_same_bits(loaded["bias"], gguf_weights(data, "Q8_0"))


def test_a_vocabulary_keeps_bytes_that_arent_utf8(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", {}, {"tokens": ["a"] * 1000 + [b"\xff"]})
    assert load(path).metadata["tokens"][-1].encode(errors="surrogateescape") == b"\xff"


@pytest.fixture
def split(tmp_path, rng):
    blocks = {f"w{i}": gguf_blocks(rng, "Q8_0", (2, 32)) for i in range(5)}
    tensors = {name: (data, "Q8_0") for name, data in blocks.items()}
    write_gguf(tmp_path / "model.gguf", tensors, {"a.number": 7}, split_max_tensors=2)
    return sorted(tmp_path.iterdir()), blocks


def test_any_part_of_a_split_file_loads_them_all(split):
    parts, blocks = split
    assert len(parts) == 3
    for part in parts:
        loaded = load(part)
        assert list(loaded) == list(blocks) and loaded.metadata["a.number"] == 7
        for name, data in blocks.items():
            assert_same_bits(loaded[name].dequantize(), gguf_weights(data, "Q8_0"))


def test_a_part_that_is_missing_misnamed_or_another_is_named(split):
    first, second, third = split[0]
    second.write_bytes(third.read_bytes())
    with pytest.raises(ValueError, match=f"part {second.name}: .* says that it is part 3 of 3"):
        load(first)
    second.unlink()
    with pytest.raises(ValueError, match=f"part {second.name}: No such file"):
        load(first)
    with pytest.raises(ValueError, match=r"one of 3 parts.* model-00001-of-00003\.gguf"):
        load(first.rename(first.with_name("renamed.gguf")))
