"""A `QuantizedMatrix` whose leaves were changed, restored, sharded or exported."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax import P
from oracle import Quantized, bf16, f16, f32, f64, normal

import jax_gemv
from jax_gemv import QuantizedMatrix, matvec, quantize, vecmat
from jax_gemv._weights import formats

USES = {
    "xla": functools.partial(matvec, kernel="xla"),
    "kernel": functools.partial(matvec, kernel="cpu_dot"),
    "vecmat": lambda q, x: vecmat(x, q.T),
    "gemv": lambda q, x: jax_gemv.gemv(1, q, x),
    "dot_general": lambda q, x: jax_gemv.dot_general(q, x, (((1,), (0,)), ((), ()))),
    "dequantize": lambda q, x: q.dequantize(),
    "row": lambda q, x: q[1],
    "column": lambda q, x: q.T[1],
    "to_codes": lambda q, x: q.to_codes(),
}


def changed(q, name, change):
    return jax.tree.map_with_path(lambda at, v: change(v) if at[0].name == name else v, q)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("codes", lambda v: v.astype(bf16), TypeError, "must be uint8, not bfloat16"),
        ("scales", lambda v: v.astype(np.uint16), TypeError, "must be floating, not uint16"),
        ("offsets", lambda v: None, TypeError, "must be floating, not NoneType"),
        ("scales", lambda v: v[:4], ValueError, "have shape (4, 4), but codes of shape (8, 128)"),
        ("codes", lambda v: v[:, :64], ValueError, "4 scales don't split a row of 64"),
    ],
)
def test_wrong_leaves_raise_while_tracing_whatever_reads_them(use, name, change, error, message):
    q = changed(quantize(np.ones((8, 128), f32), "uint8", group_size=32), name, change)
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(USES[use], q, np.ones(q.shape[1], f32))


@pytest.mark.parametrize(("name", "dtype"), [("scales", f64), ("offsets", f32)], ids=str)
def test_any_float_scales_work(platform, rng, x64, name, dtype):
    matrix, x = Quantized(rng, (512, 512), "uint8", 32), normal(rng, 512)
    matrix.assert_matvec(changed(matrix.q, name, lambda v: v.astype(dtype)) @ x, x)


@pytest.mark.parametrize(("saved", "like"), [(64, 32), (32, 64), (64, None), (None, 64)])
def test_leaves_restored_under_another_group_size_are_refused(rng, saved, like):
    saved, like = (Quantized(rng, (2, 256), "uint3", size).q for size in (saved, like))
    restored = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(saved))
    with pytest.raises(ValueError, match=f"contradicts group_size={like.group_size}"):
        restored.dequantize()


def in_column_shards(fn, q, x, whole=()):
    """The sum of `fn` on four shards of the columns. The leaves in `whole` aren't split."""
    specs = jax.tree.map_with_path(lambda at, _: P() if at[0].name in whole else P(None, "d"), q)
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    options = {"mesh": mesh, "in_specs": (specs, P("d")), "out_specs": P()}
    return jax.shard_map(lambda q, x: jax.lax.psum(fn(q, x), "d"), **options)(q, x)


@pytest.mark.parametrize("format", [name for name in formats.QUANTIZED if name != "nvfp4"])
def test_shards_of_the_codes_under_whole_scales_are_refused(rng, format):
    q = Quantized(rng, (2, 1024), format, 512).q
    fn = functools.partial(in_column_shards, matvec, whole=("scales", "offsets"))
    with pytest.raises(ValueError, match=r"contradicts group_size=512|but codes of shape"):
        jax.eval_shape(fn, q, np.ones(1024, f32))


def test_shards_of_the_scales_over_whole_codes_are_refused(rng):
    q = Quantized(rng, (2, 256), "int4", 64).q
    with pytest.raises(ValueError, match="256 int4 codes has 1 scales, which contradicts"):
        in_column_shards(lambda q, x: q.dequantize(), q, np.ones(256, f32), ("codes",))


@pytest.mark.parametrize("group_size", [None, 256])
def test_shards_may_share_a_rows_only_scale(cpu, rng, group_size):
    codes, scales, x = rng.integers(-8, 8, (4, 256)), normal(rng, (4, 1)), normal(rng, 256)
    q = QuantizedMatrix.from_codes(codes, scales, format="int4", group_size=group_size)
    got = cpu.on_kernels(functools.partial(in_column_shards, matvec, whole=("scales",)), q, x)
    oracle.assert_matvec(got, codes * oracle.wide(scales), x)


@pytest.mark.parametrize(("length", "group_size"), [(250, None), (496, 128)])
def test_shards_of_a_padded_row_are_refused(length, group_size):
    codes, scales = np.ones((2, length), int), np.ones((2, 4 if group_size else 1), f32)
    q = QuantizedMatrix.from_codes(codes, scales, format="int8", group_size=group_size)
    whole = () if group_size else ("scales",)
    with pytest.raises(ValueError, match="end in padding, so they can't be cut"):
        in_column_shards(lambda q, x: q.dequantize(), q, np.ones(4, f32), whole)


def test_rows_of_two_lengths_may_have_the_same_padding(rng):
    for length in (45, 77):
        matrix = Quantized(rng, (2, length), "int8")
        np.testing.assert_array_equal(matrix.q.dequantize(), matrix.weights)


@given(st.integers(1, 12), st.integers(2, 9), st.sampled_from([32, 64, 128, 256, 512]))
@example(3, 2, 128)
def test_codes_in_groups_of_a_power_of_two_are_never_misread(blocks, groups, size):
    """Their length is that of some equal groups, so the shapes fit another reading."""
    length = 32 * blocks * groups
    shapes = [jax.ShapeDtypeStruct((1, length), np.int8), np.ones((1, -(-length // size)), f32)]
    try:
        q = jax.eval_shape(functools.partial(QuantizedMatrix.from_codes, format="int8"), *shapes)
    except ValueError as error:
        assert length % size and "group_size" in str(error)
    else:
        assert q.group_size == (size if length > size else None)


def test_an_ambiguous_group_size_is_asked_for_and_no_other():
    def from_codes(length, **options):
        codes, scales = np.zeros((1, length), int), np.ones((1, length // 96), f32)
        return QuantizedMatrix.from_codes(codes, scales, format="int4", **options)

    with pytest.raises(ValueError, match="Pass group_size=96 or group_size=128"):
        from_codes(192)
    assert from_codes(192, group_size=96).group_size == from_codes(576).group_size == 96


@pytest.mark.parametrize("axis", [-1, -2])
def test_a_stated_group_size_allows_a_short_last_group(backend, rng, axis):
    codes, scales, x = rng.integers(-8, 8, (5, 192)), normal(rng, (5, 2), f16), normal(rng, 192)
    weights = codes * oracle.wide(scales).repeat(128, 1)[:, :192]
    given = [np.swapaxes(value, axis, -1) for value in (codes, scales)]
    q = QuantizedMatrix.from_codes(*given, format="int4", group_size=128, axis=axis)
    assert (q.shape, q.group_size) == (given[0].shape, 128)
    jax.tree.map(np.testing.assert_array_equal, [oracle.wide(v) for v in q.to_codes()[:2]], given)
    q = q if axis == -1 else q.T
    np.testing.assert_array_equal(q.dequantize(), weights)
    np.testing.assert_array_equal(q.T[100], weights[:, 100])
    magnitude = np.full(5, 192 * np.abs(weights).max() * np.abs(x).max())
    oracle.assert_within_bound(backend.on_kernels(matvec, q, x), weights @ x, magnitude)


@pytest.mark.parametrize(
    ("group_size", "message"),
    [(64, "need (5, 3) for group_size=64"), (192, "need (5, 1)"), (100, "multiple of 32")],
)
def test_a_stated_group_size_must_agree_with_the_scales(group_size, message):
    codes, scales = np.zeros((5, 192), int), np.ones((5, 2), f32)
    with pytest.raises(ValueError, match=re.escape(message)):
        QuantizedMatrix.from_codes(codes, scales, format="int4", group_size=group_size)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_large_matrix_is_checked_and_packed_in_pieces(rng, monkeypatch, convert, axis):
    monkeypatch.setattr("jax_gemv._weights.pieces.PIECE_ELEMENTS", 1000)
    codes = np.swapaxes(rng.integers(-8, 8, (2, 45, 64), np.int8), axis, -1).copy()
    scales = np.swapaxes(np.ones((2, 45, 1), f32), axis, -1)
    q = QuantizedMatrix.from_codes(convert(codes), scales, format="int4", axis=axis)
    np.testing.assert_array_equal(q.dequantize(), codes)
    codes[1, 40, 41] = 9
    with pytest.raises(ValueError, match=re.escape("codes[1, 40, 41] is 9")):
        QuantizedMatrix.from_codes(convert(codes), scales, format="int4", axis=axis)


@pytest.mark.parametrize("format", ["int8", "q6_k"])
def test_it_is_an_argument_of_a_serialized_export(rng, format):
    matrix, x = Quantized(rng, (8, 256), format, 32), normal(rng, 256)
    stored = jax.export.export(jax.jit(lambda q, x: (q @ x, q.T)))(matrix.q, x).serialize()
    out, transposed = jax.export.deserialize(stored).call(matrix.q, x)
    matrix.assert_matvec(out, x)
    np.testing.assert_array_equal(transposed.T.dequantize(), matrix.q.dequantize())


@pytest.mark.parametrize("spec", [P("d", None), P(None, "d")], ids=str)
def test_the_documented_way_to_shard_a_matrix_quantized_down_its_columns(cpu, rng, spec):
    matrix, x = Quantized(rng, (16, 256), "int4", 32), normal(rng, 256)
    kinds = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), kinds, devices=jax.devices("cpu"))):
        q = jax.device_put(matrix.q.T, P(*spec[::-1]))
        assert jax.typeof(q.dequantize()).sharding.spec == spec
        matrix.assert_matvec(cpu.on_kernels(vecmat, x, q), x)


def test_huge_elements_of_x_may_meet_tiny_columns(backend, rng):
    factors = np.where(np.arange(1024) % 97 == 0, 1e4, 1).astype(f32)
    w, x = normal(rng, (64, 1024)) / factors, normal(rng, 1024) * factors
    q = quantize(w, "int4", group_size=32)
    dense, largest = oracle.wide(q.dequantize()), np.abs(x).reshape(-1, 32).max(1).repeat(32)
    for got in backend.every_plan(matvec, q, x):
        oracle.assert_within_bound(got, dense @ x, np.abs(dense) @ largest)
        np.testing.assert_allclose(got, dense @ x, rtol=1e-3)
