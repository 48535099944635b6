"""What would raise on concrete arrays gives NaN on traced ones, and the NaN reaches products."""

import functools

import jax
import numpy as np
import pytest
from oracle import Quantized, f32, normal

from jax_gemv import QuantizedMatrix, matvec, quantize, vecmat
from jax_gemv._weights.formats import FORMATS
from jax_gemv._weights.recipes import RECIPES

SHAPE = (4, 256)
COMMON = ("int8", "q5_1", "mxfp4")
"""One for each type of scale. The others only take time to compile."""


@pytest.mark.parametrize(
    "format",
    [name if name in COMMON else pytest.param(name, marks=pytest.mark.slow) for name in RECIPES],
)
def test_traced_weights_that_the_scales_cannot_reach_give_nan(rng, format):
    fn = jax.jit(lambda w: quantize(w, format).dequantize())
    is_f16 = FORMATS[format].span is not None and format != "mxfp4"
    w = normal(rng, SHAPE)
    assert np.isfinite(fn(w)).all() and not np.any(fn(0 * w))
    assert np.isnan(fn(w * f32.type(1e-8 if is_f16 else 1e-37))).all()
    for bad in (np.nan, np.inf, -np.inf, 4e4 if is_f16 else -2e38):
        w[1, 7] = bad
        back = np.asarray(fn(w))
        assert np.isnan(back[1]).all() and np.isfinite(back[[0, 2, 3]]).all()


def test_float64_weights_below_float32s_range_are_not_taken_for_zeros(x64):
    w = np.full(SHAPE, 1e-60)
    with pytest.raises(ValueError, match="largest size is 1e-60, but must be at least 6e-36"):
        quantize(w, "int8")
    assert np.isnan(jax.jit(lambda w: quantize(w, "int8").dequantize())(w)).all()


def test_small_weights_that_a_traced_function_closes_over_raise():
    with pytest.raises(ValueError, match="largest size is 1e-08"):
        jax.eval_shape(lambda: quantize(np.full(SHAPE, 1e-8, f32), "iq4_nl"))


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("format", "bad"), [("int4", 8), ("int8", -129), ("uint4", -1)])
def test_a_traced_code_out_of_range_or_an_infinite_factor_gives_nan(format, bad, axis):
    codes, factors = np.ones((4, 64), np.int32), np.ones((1 + (format == "uint4"), 4, 1), f32)
    codes[1, 7], factors[-1, 2] = bad, -np.inf
    build = functools.partial(QuantizedMatrix.from_codes, format=format, axis=axis)
    given = [np.swapaxes(array, axis, -1) for array in (codes, *factors)]
    back = np.swapaxes(jax.jit(lambda *given: build(*given).dequantize())(*given), axis, -1)
    assert np.isnan(back[1:3]).all() and (back[::3] == len(factors)).all()


@pytest.mark.parametrize("format", ["int8", "q4_k", "mxfp4"])
def test_a_nan_scale_reaches_its_outputs_on_every_kernel(backend, rng, format):
    """Even where `x` is 0, as in exact arithmetic."""
    q = Quantized(rng, SHAPE, format, 256).q
    scales = np.array(q.scales)
    scales[1] = 255 if format == "mxfp4" else np.nan
    q = jax.tree.map(lambda leaf: scales if leaf is q.scales else leaf, q)
    x = normal(rng, (2, SHAPE[1])) * np.array([[1], [0]], f32)

    def both(q, x):
        return matvec(q, x), vecmat(x[:, : SHAPE[0]], q)

    for along, down in backend.every_plan(both, q, x, xla=True):
        assert (np.isnan(along) == [False, True, False, False]).all() and np.isnan(down).all()
