"""`quantize` rounds to the nearest code, under scales that fit their storage and the weights."""

import functools
import re
import subprocess
import sys

import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import CODE_RANGES, FORMATS, f32, normal, wide

from jax_gemv import quantize
from jax_gemv._weights import formats, pieces

FLOAT8 = oracle.wide(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn))
OTHER_WIDTHS = ["uint2", "uint3", "uint5", "uint6", "uint7"]
TWO_LEVEL = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"]
F16_SCALES = ["q5_0", "q5_1", "iq4_nl", *TWO_LEVEL]
NAMED = [*F16_SCALES, "mxfp4"]
SHAPE = (64, 1024)
"""Most tests share one shape, so that each format is compiled once."""


def in_groups(w, format, **options):
    return quantize(w, format, group_size=None if format in NAMED else 32, **options)


def rms_error(back, w):
    return np.linalg.norm(wide(back) - wide(w)) / np.linalg.norm(wide(w))


def assert_same(q, other):
    assert jax.tree.all(jax.tree.map(np.array_equal, q, other))


def factors(q):
    """Each group's scale and offset, read from the leaves as docs/stored-formats.md says."""
    format, leaves = formats.FORMATS[q.format], q._leaves()
    scales = wide(leaves.scales)
    scales = 2 ** (scales - 127) if format.exponent_scales else scales
    offsets = wide(leaves.offsets) if format.has_offsets else 0 * scales
    if not format.subscales:
        return scales, offsets
    integers, count = np.asarray(leaves.subscales).view(np.int8), format.span // format.group_size
    fine = (integers[..., 0::2], integers[..., 1::2]) if format.has_offsets else (integers, 0)
    return np.repeat(scales, count, -1) * fine[0], np.repeat(offsets, count, -1) * fine[1]


def group_errors(q, w):
    """Each weight's error, in its group, once no code is shown to be closer than the chosen one."""
    format, (scales, offsets) = formats.FORMATS[q.format], factors(q)
    assert np.all(np.isfinite(scales)) and np.all(np.isfinite(offsets))
    w, back = (
        np.moveaxis(wide(array), q.axis, -1).reshape(*scales.shape, -1)
        for array in (w, jax.jit(lambda q: q.dequantize())(q))
    )
    low, high = format.code_range
    values = format.unit * np.array(format.table or range(low, high + 1))
    nearest = functools.reduce(
        np.minimum, (np.abs((scales * value + offsets)[..., None] - w) for value in values)
    )
    slack = 4 * np.finfo(f32).eps * (np.abs(w) + np.abs(back) + np.abs(offsets)[..., None])
    assert np.all(np.abs(back - w) <= nearest + slack)
    return back - w


def assert_no_worse_than_the_range(q, w):
    """In every group, the fitted scale beats the one that just reaches the extreme weights."""
    errors, (low, high) = group_errors(q, w), formats.FORMATS[q.format].code_range
    groups = np.moveaxis(wide(w), q.axis, -1).reshape(errors.shape)

    def to_bfloat16(value, rounding):
        step = 2.0 ** (np.frexp(value)[1] - 8)
        return rounding(value / step) * step

    if low:
        peak = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1)
        scales = np.where(peak > 0, -1, 1) * to_bfloat16(np.abs(peak / low), np.ceil)
    else:
        groups = groups - to_bfloat16(groups.min(-1, keepdims=True), np.floor)
        scales = to_bfloat16(groups.max(-1, keepdims=True) / high, np.ceil)
    plain = scales * np.clip(np.round(groups / np.where(scales, scales, 1)), low, high)
    # A fitted scale is stored to half a bf16 ulp, which moves the weights at right angles to their
    # errors. An offset's f32 sum is rounded too.
    stored = np.sum((2**-8 * plain) ** 2, -1) * (low == 0)
    summed = np.finfo(f32).eps * np.linalg.norm(
        np.moveaxis(wide(w), q.axis, -1).reshape(errors.shape), axis=-1
    )
    assert np.all(
        np.linalg.norm(errors, axis=-1)
        <= np.sqrt(np.sum((plain - groups) ** 2, -1) + stored) + 4 * summed
    )


def assert_covered(q, w):
    """No other code is closer, and the steps are as fine as the group's range allows."""
    codes, scales, offsets = (0 if v is None else oracle.wide(v) for v in q.to_codes())
    size = w.shape[q.axis] // scales.shape[q.axis]
    assert np.all(np.isfinite(scales)) and np.all(scales >= np.finfo(f32).tiny)
    scales = np.repeat(scales, size, q.axis)
    offsets = offsets if np.isscalar(offsets) else np.repeat(offsets, size, q.axis)
    position = (oracle.wide(w) - offsets) / scales
    if q.format in CODE_RANGES:
        nearest, levels = np.abs(position - np.round(position)), CODE_RANGES[q.format][1]
        allowed = 0.5
    else:
        nearest, levels, allowed = np.nanmin(np.abs(position[..., None] - FLOAT8), -1), 448, 16
    slack = 4 * np.finfo(f32).eps * np.maximum(np.abs(position), 1)
    assert np.all(np.abs(position - codes) <= np.minimum(nearest, allowed) + slack)
    groups = np.moveaxis(position, q.axis, -1).reshape(-1, size)
    used = np.abs(groups).max(-1)
    assert np.all((used == 0) | (used >= levels * (1 - 2**-6)))


def assert_nearest(q, w):
    is_fitted = formats.FORMATS[q.format].bits < 8 or q.format == "uint7"
    (assert_no_worse_than_the_range if is_fitted else assert_covered)(q, w)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("group_size", "axis"), [(None, -1), (32, 2), (96, -2), (None, 1)])
def test_weights_round_to_the_nearest_code(rng, format, group_size, axis):
    w = normal(rng, (2, 192, 64 if group_size else 45))
    q = quantize(w, format, group_size=group_size, axis=axis)
    assert (q.shape, q.group_size, q.scales.dtype) == (w.shape, group_size, oracle.bf16)
    assert_nearest(q, w)


@pytest.mark.parametrize("format", [*FORMATS, "uint2", "uint7"])
def test_zero_constant_tiny_and_huge_groups(rng, format):
    noise = normal(rng, 32)
    rows = [0 * noise, 0 * noise + 0.3, 0 * noise - 1e30, noise * 1e-30, noise * 1e30, 1000 + noise]
    w = np.array([*rows, np.sign(noise) * 1e38], f32)
    q = quantize(w, format, group_size=32)
    assert_nearest(q, w)
    back = np.asarray(q.dequantize())
    assert not back[0].any() and np.all(np.isfinite(back))
    np.testing.assert_allclose(back[1:3], w[1:3], rtol=2**-6)


@pytest.mark.parametrize("format", OTHER_WIDTHS)
def test_other_widths_are_fitted_like_uint4(rng, format):
    w = normal(rng, SHAPE)
    q = quantize(w, format, group_size=64)
    assert (q.format, q.group_size, q.scales.dtype) == (format, 64, oracle.bf16)
    assert_nearest(q, w)


# From ggml_quantize_chunk with no importance matrix, on the weights of the test below.
LLAMA_CPP_ERRORS = {
    "int4": (0.08623, 0.10670),
    "uint4": (0.07820, 0.08954),
    "q5_0": (0.04278, 0.05332),
    "q5_1": (0.03804, 0.04341),
    "mxfp4": (0.11560, 0.12507),
    "iq4_nl": (0.07649, 0.08779),
    "iq4_xs": (0.07702, 0.08855),
    "q2_k": (0.29610, 0.33083),
    "q3_k": (0.15148, 0.17616),
    "q4_k": (0.07147, 0.08280),
    "q5_k": (0.03629, 0.04188),
    "q6_k": (0.01778, 0.02132),
}


@pytest.mark.parametrize("format", LLAMA_CPP_ERRORS)
def test_the_error_is_no_larger_than_that_of_llama_cpp(format):
    rng = np.random.default_rng(0)
    samples = normal(rng, SHAPE), rng.standard_t(5, SHAPE).astype(f32)
    for w, limit in zip(samples, LLAMA_CPP_ERRORS[format], strict=True):
        errors = group_errors(in_groups(w, format), w)
        assert np.linalg.norm(errors) <= limit * np.linalg.norm(w)


@pytest.mark.parametrize(
    ("format", "kind"),
    [("int4", "Q4_0"), ("uint4", "Q4_1"), ("q5_0", "Q5_0"), ("q5_1", "Q5_1"), ("mxfp4", "MXFP4")],
)
def test_the_error_is_no_larger_than_that_of_the_gguf_package(rng, format, kind):
    w, kind = 0.02 * rng.laplace(size=SHAPE).astype(f32), gguf.GGMLQuantizationType[kind]
    theirs = gguf.quants.dequantize(gguf.quants.quantize(w, kind), kind)
    assert rms_error(in_groups(w, format).dequantize(), w) <= rms_error(theirs, w)


@pytest.mark.parametrize("format", ["int4", "uint4", "q5_0", "q5_1", "iq4_nl", "mxfp4"])
def test_weights_that_the_format_holds_are_kept_exactly(rng, format):
    kind = formats.FORMATS[format]
    values = np.sort(kind.table or np.arange(kind.code_range[0], kind.code_range[1] + 1))
    groups = rng.choice(values, (np.prod(SHAPE) // 32, 32))
    groups[:, :2] = values[0], values[-1]
    w = (groups * 2.0 ** rng.integers(-9, 4, (len(groups), 1))).reshape(SHAPE).astype(f32)
    np.testing.assert_array_equal(in_groups(w, format).dequantize(), w)


@pytest.mark.parametrize(
    ("format", "low", "high"),
    [
        ("q2_k", 0, 15),
        ("q3_k", -32, 31),
        ("q4_k", 0, 63),
        ("q5_k", 0, 63),
        ("q6_k", -128, 127),
        ("iq4_xs", -32, 31),
    ],
)
def test_two_level_formats_fit_the_fields_of_gguf(rng, format, low, high):
    w = (normal(rng, SHAPE) + 2 * np.repeat(normal(rng, (64, 32)), 32, -1)).astype(f32)
    leaves = quantize(w, format)._leaves()
    integers = np.asarray(leaves.subscales).view(np.int8)
    assert (integers.min(), integers.max()) == (low, high)
    assert leaves.scales.dtype == np.float16
    assert leaves.offsets is None or np.all(np.asarray(leaves.offsets) <= 0)


@pytest.mark.parametrize("format", NAMED)
def test_named_formats_on_zero_constant_tiny_and_huge_rows(rng, format):
    w, noise = normal(rng, SHAPE), rng.uniform(-1, 1, SHAPE[1])
    huge = 3e4 if format in F16_SCALES else 1e38
    w[:8] = np.array([0 * noise, 0.375 + 0 * noise, -3 + 0 * noise, huge * noise, 1e-3 * noise,
                      huge * np.sign(noise), 1000 + noise, 1e-30 * noise])  # fmt: skip
    errors = group_errors(quantize(w, format), w).reshape(SHAPE)
    assert not errors[0].any()
    assert np.all(np.abs(errors[1:3]) <= 2**-8 * np.abs(w[1:3]))
    # The widest gap between codes, against the largest weight: mxfp4's is from 4 to 6.
    step = 1 / 2 if format == "mxfp4" else 4 / 2 ** formats.FORMATS[format].bits
    assert np.all(errors[3:7].std(-1) <= step / 2 * np.abs(w[3:7]).max(-1))
    assert np.abs(errors[7]).max() <= (2**-24 if format in F16_SCALES else 0.3e-30)


@pytest.mark.parametrize("format", ["q5_1", "q6_k", "iq4_nl"])
def test_the_smallest_matrix_allowed_under_f16_scales_is_still_accurate(rng, format):
    w = normal(rng, SHAPE)
    tiny = w * (3.01e-5 / np.abs(w).max())
    limit = 1.5 * LLAMA_CPP_ERRORS[format][0]
    assert rms_error(quantize(tiny, format).dequantize(), tiny) <= limit
    assert not np.any(quantize(0 * w, format).dequantize())


@pytest.mark.parametrize(("format", "bad"), [("q5_1", 1e12), ("iq4_nl", np.nan), ("int4", np.inf)])
def test_traced_weights_out_of_range_do_not_come_back_finite(rng, format, bad):
    w = normal(rng, SHAPE)
    w[1, 7] = bad
    back = jax.jit(lambda w: in_groups(w, format).dequantize())(w)
    assert np.isfinite(back[0]).all() and not np.isfinite(back[1, 7])


@given(
    st.integers(0, 2**32).map(np.random.default_rng),
    st.sampled_from(["int4", "uint4", *NAMED]),
    st.integers(-10, 6),
    st.floats(-3, 3),
    st.floats(0, 0.95),
)
@example(np.random.default_rng(0), "uint4", 0, -2.0, 0.5)  # Ranges of exactly 15 scales.
def test_random_weights_get_their_nearest_codes(rng, format, exponent, mean, zeros):
    spread = np.repeat(2.0 ** rng.integers(-8, 1, (64, 64)), 16, -1)
    w = 2.0**exponent * spread * (normal(rng, SHAPE) + mean) * (rng.random(SHAPE) > zeros)
    w = w.astype(f32)
    q = in_groups(w, format)
    if format not in NAMED:
        assert_nearest(q, w)
    assert np.linalg.norm(group_errors(q, w)) <= 2.5 * LLAMA_CPP_ERRORS[format][1] * np.linalg.norm(
        w
    )


@pytest.mark.parametrize("format", ["Q4_K", "IQ4_XS"])
@pytest.mark.thorough
def test_a_named_format_on_a_stack_along_its_columns(rng, format):
    w = normal(rng, (2, 512, 3), oracle.bf16)
    q = quantize(w, format, group_size=32, axis=1)
    assert (q.format, q.shape, q.group_size, q.axis) == (format.lower(), w.shape, 32, -2)
    assert np.linalg.norm(group_errors(q, w)) < 0.08 * np.linalg.norm(wide(w))
    assert_same(jax.vmap(lambda w: quantize(w, format, axis=0))(w), q)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_give_sharded_leaves(rng, kind):
    w, mesh = normal(rng, SHAPE), jax.make_mesh((4,), ("rows",), (kind,))
    sharding = NamedSharding(mesh, P("rows", None))
    q = quantize(jax.device_put(w, sharding), "q4_k")
    assert all(leaf.sharding.is_equivalent_to(sharding, 2) for leaf in jax.tree.leaves(q))
    assert_same(jax.device_get(q), quantize(w, "q4_k"))


def test_strict_settings_and_float64_change_nothing(rng):
    w = normal(rng, SHAPE)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        q = quantize(wide(w), "q4_k")
    assert_same(q, quantize(w, "q4_k"))


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_a_matrix_cut_into_pieces_gets_the_same_leaves(rng, monkeypatch, place):
    w = normal(rng, (150, SHAPE[1]))
    parts = [quantize(w[start : start + 64], "q5_k") for start in (0, 64, 86)]
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", np.prod(SHAPE))
    whole = quantize(place(w), "q5_k")
    for start, part in zip((0, 64, 86), parts, strict=True):
        assert_same(jax.tree.map(lambda leaf, start=start: leaf[start : start + 64], whole), part)


_PEAK_MEMORY = """
import sys, jax, jax.numpy as jnp, numpy as np, jax_gemv

def status(name):
    return 1024 * int(open("/proc/self/status").read().split(name + ":")[1].split()[0])

module, dtype, format = sys.argv[1:]
w = {"numpy": np, "jax": jnp}[module].full((49152, 3072), 0.5, jnp.dtype(dtype))
jax.block_until_ready((w, jnp.zeros(1)))
before = status("VmRSS")
q = jax.block_until_ready(jax_gemv.quantize(w, format, group_size=32))
# An offset holds 0.5 exactly. Without one, a weight is within half a step.
# In q4_k, two terms of at most 16 steps and 1 step each have an f16 factor that is rounded up.
bound = {"uint4": 0, "q4_k": 0.5 / 15 * 17 * 2**-10}.get(format, 0.5 / 127 * (1 + 2**-7) / 2)
assert (abs(q[-1] - 0.5) <= bound).all()
print(status("VmHWM") - before - q.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "case",
    [
        "numpy bfloat16 uint4",
        pytest.param("jax bfloat16 q4_k", marks=pytest.mark.slow),
        pytest.param("numpy float64 int8", marks=pytest.mark.slow),
    ],
)
@pytest.mark.thorough
def test_a_large_embedding_needs_at_most_300_mb_more(case):
    command = [sys.executable, "-c", _PEAK_MEMORY, *case.split()]
    assert int(subprocess.check_output(command)) <= 300e6


@pytest.mark.parametrize("format", ["uint4", "float8_e4m3fn"])
def test_jit_and_vmap_give_the_same_leaves(rng, format):
    w, fn = (
        normal(rng, (3, 64, 8)),
        functools.partial(quantize, format=format, group_size=32, axis=-2),
    )
    for transformed in (jax.jit(fn), jax.vmap(fn)):
        assert jax.tree.all(jax.tree.map(np.array_equal, transformed(w), fn(w)))


@pytest.mark.parametrize(("format", "limit"), [("int4", 0.57), ("int8", 1.07)])
def test_bytes_per_weight(format, limit):
    assert quantize(jnp.ones((64, 576)), format, group_size=32).nbytes <= limit * 64 * 576


@pytest.mark.parametrize("format", ["uint4", "q4_k", "mxfp4"])
@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (0, 3, 256)], ids=str)
def test_empty_matrices(shape, format):
    q = quantize(np.ones(shape, f32), format)
    assert q.dequantize().shape == shape
    np.testing.assert_array_equal(q @ np.ones(shape[-1], f32), np.zeros(shape[:-1]))


W = np.ones((2, 576), f32)


def _with(value, dtype=f32):
    w = W.astype(dtype)
    w[1, 7] = value
    return w


@pytest.mark.parametrize(
    ("w", "options", "error", "message"),
    [
        (W, {"group_size": 128}, ValueError, "length, 576. Use 96, or 192, or None"),
        (W, {"group_size": 48}, ValueError, "Use 32, or 64, or None"),
        (W[:, :45], {"group_size": 32}, ValueError, "45. Use None"),
        (W, {"group_size": 0}, ValueError, "group_size 0"),
        (W, {"group_size": 32.0}, TypeError, "not 32.0"),
        (W, {"format": "int3"}, ValueError, "'int3' is unknown"),
        (W, {"format": "IQ2_XS"}, ValueError, "iq2_xs is read-only"),
        (W, {"format": "nvfp4"}, ValueError, "nvfp4 is read-only"),
        (W, {"format": "q4_k"}, ValueError, "multiple of 256, not 576. Formats that fit: int8"),
        (W, {"format": "q6_k"}, ValueError, "uint7, nf4, q5_0, q5_1, iq4_nl, mxfp4."),
        (W[:, :45], {"format": "q5_0"}, ValueError, "uint6, uint7, nf4."),
        (W, {"format": "q5_0", "group_size": 64}, ValueError, "64, but q5_0 has groups of 32"),
        (_with(4e4), {"format": "q5_1"}, ValueError, "w[1, 7] is 40000, but must be finite, and"),
        (W * 1e-6, {"format": "iq4_nl"}, ValueError, "1e-06, but must be at least 3e-05 for"),
        (W[None], {"axis": 0}, ValueError, "axis is 0"),
        (W[0], {}, ValueError, "w must be a matrix"),
        (W * 1j, {}, TypeError, "not complex64"),
        (_with(np.nan), {}, ValueError, "w[1, 7] is nan"),
        (jnp.asarray(_with(np.nan, oracle.bf16)), {}, ValueError, "w[1, 7] is nan"),
        (jnp.asarray(_with(-np.inf)), {}, ValueError, "w[1, 7] is -inf"),
        (_with(1e300, np.float64), {}, ValueError, "w[1, 7] is 1e+300"),
    ],
)
def test_bad_arguments_raise(w, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        quantize(w, **{"format": "int8", **options})


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("format", ["uint4", "q4_k"])
def test_a_nan_is_found_anywhere_in_a_large_matrix(rng, place, format):
    """XLA's `min` and `max` on a CPU pass over NaN, but only in arrays of some size."""
    for row, column in rng.integers(0, SHAPE, (10, 2)):
        w = normal(rng, SHAPE)
        w[row, column] = np.nan
        with pytest.raises(ValueError, match=re.escape(f"w[{row}, {column}] is nan")):
            in_groups(place(w), format)


def test_concrete_weights_are_checked_inside_a_traced_function():
    with pytest.raises(ValueError, match=re.escape("w[1, 7] is inf")):
        jax.eval_shape(lambda: quantize(_with(np.inf), "int8"))
