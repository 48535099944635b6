"""Expected values from NumPy in float64, and tolerances from the numerical contract."""

import ml_dtypes
import numpy as np

import jax_gemv
from jax_gemv._weights import formats
from jax_gemv._weights.codes import Leaves

bf16 = np.dtype(ml_dtypes.bfloat16)
f16, f32, f64 = map(np.dtype, ("float16", "float32", "float64"))
c64, c128 = map(np.dtype, ("complex64", "complex128"))

DTYPE_PAIRS = [(f32, f32), (f64, f64), (bf16, bf16), (f16, f16), (bf16, f32), (f16, f32)]
CODE_RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15)}
FORMATS = [*CODE_RANGES, "float8_e4m3fn"]
OTHER_FORMATS = [name for name in formats.QUANTIZED if name not in FORMATS]
ERROR_FACTOR = 16
QUANTIZED_SHARE = 1e-3
"""The share of its exact value by which a quantized product's output may be off instead."""


def wide(array):
    array = np.asarray(array)
    return array.astype(c128 if array.dtype.kind == "c" else f64)


def normal(rng, shape, dtype=f32):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def matvec(a, x):
    """Term by term, so that NaN and infinity spread as in exact arithmetic."""
    with np.errstate(invalid="ignore"):
        return np.einsum("...mk,...k->...m", wide(a), wide(x))


def assert_within_bound(got, exact, magnitude, sum_dtype=None, factor=ERROR_FACTOR):
    """`magnitude` is Σ|a||x|. The bound adds half an ulp of the result's type."""
    if got.dtype.kind == "c":
        for part in (np.real, np.imag):
            assert_within_bound(part(np.asarray(got)), part(exact), magnitude, sum_dtype, factor)
        return
    result = ml_dtypes.finfo(got.dtype)
    sums = np.finfo(sum_dtype or (f64 if got.dtype == f64 else f32))
    got, finite = wide(got), np.isfinite(exact)
    assert got.shape == exact.shape
    np.testing.assert_array_equal(got[~finite], exact[~finite])
    got, exact, magnitude = got[finite], exact[finite], magnitude[finite]
    summing = factor * float(sums.eps) * magnitude
    rounding = float(result.eps) / 2 * np.maximum(np.abs(exact) + summing, float(result.tiny))
    excess = np.abs(got - exact) - (summing + rounding)
    assert np.all(excess <= 0), f"off by {np.max(excess):g} more than the bound allows"


def assert_matvec(got, a, x, **options):
    assert_within_bound(got, matvec(a, x), matvec(np.abs(wide(a)), np.abs(wide(x))), **options)


def assert_small_outputs(got, a, x):
    """The bound on a quantized product that takes the true `a` and `x`."""
    exact, magnitude = matvec(a, x), matvec(np.abs(wide(a)), np.abs(wide(x)))
    least = QUANTIZED_SHARE * np.abs(exact) / (ERROR_FACTOR * float(np.finfo(f32).eps))
    assert_within_bound(got, exact, np.maximum(magnitude, least), f32)


def plane(units, bits):
    """docs/stored-formats.md's layout of `bits` bits for each element, one bit at a time."""
    if bits == 8:
        return units.astype(np.uint8)
    word, within = np.divmod(np.arange(units.shape[-1]), 32 // bits)
    first = 32 * word + 4 * (within % 8) + bits * (within // 8)
    stream = np.zeros((*units.shape[:-1], units.shape[-1] * bits), np.uint8)
    for bit in range(bits):
        stream[..., first + bit] = units >> bit & 1
    return np.packbits(stream, axis=-1, bitorder="little")


def _float8(rng, shape):
    """Any but NaN."""
    bits = rng.integers(0, 127, shape) + 128 * rng.integers(0, 2, shape)
    return bits.astype(np.uint8).view(ml_dtypes.float8_e4m3fn)


class Quantized:
    """Random codes as a `QuantizedMatrix` `q` of `(..., M, K)`, and its `weights` in float64."""

    def __init__(self, rng, shape, format, group_size=None, scale_dtype=bf16):
        """Where the format's name fixes the weights per float scale, `group_size` is ignored."""
        if format in OTHER_FORMATS:
            self._from_leaves(rng, shape, formats.FORMATS[format], group_size, scale_dtype)
            return
        self.group = group_size or shape[-1]
        if format in CODE_RANGES:
            low, high = CODE_RANGES[format]
            codes = rng.integers(low, high + 1, shape)
        else:
            codes = _float8(rng, shape)
        groups = (*shape[:-1], shape[-1] // self.group)
        scales = (rng.standard_normal(groups) / np.abs(wide(codes)).max(initial=1)).astype(
            scale_dtype
        )
        offsets = normal(rng, groups, scale_dtype) if format.startswith("u") else None
        options = {"format": format, "group_size": group_size if groups[-1] > 1 else None}
        self.q = jax_gemv.QuantizedMatrix.from_codes(codes, scales, offsets, **options)
        scaled = wide(codes) * self._spread(wide(scales))
        shifts = 0 if offsets is None else self._spread(wide(offsets))
        self.weights = scaled + shifts
        self.sizes = self.largest(np.abs(scaled) + np.abs(shifts))

    def _from_leaves(self, rng, shape, format, group_size, scale_dtype):
        *rows, length = shape
        span = format.span or group_size or -(-length // 32) * 32
        stored, self.group = -(-length // span) * span, format.group_size or span
        codes = rng.integers(*format.code_range, (*rows, stored), endpoint=True)
        units = codes - format.code_range[0]
        values = format.unit * (codes if format.table is None else np.array(format.table)[codes])

        count, groups = (*rows, stored // span), (*rows, stored // self.group)
        subfactors = [np.ones(groups)] * 2
        if format.subscales == "int8":
            subfactors = rng.integers(-128, 128, (2, *groups), np.int8)
        elif format.subscales:
            subfactors = [_float8(rng, groups)] * 2
        reach = np.abs(wide(subfactors[0])).max(initial=1)
        scales = (rng.standard_normal(count) / np.abs(values).max(initial=1) / reach).astype(
            scale_dtype
        )
        offsets = (rng.standard_normal(count) / reach).astype(scale_dtype)
        factors = [wide(scales), wide(offsets) * format.has_offsets]
        if format.exponent_scales:
            scales = rng.integers(120, 130, count, np.uint8)
            factors[0] = 2.0 ** (wide(scales) - 127)
        scale, shifts = (
            np.repeat(factor, span, -1) * self._spread(wide(subfactor))
            for factor, subfactor in zip(factors, subfactors, strict=True)
        )
        self.weights = (values * scale + shifts)[..., :length]
        self.sizes = self.largest((np.abs(values * scale) + np.abs(shifts))[..., :length])

        low, high = format.packing.low_bits, format.packing.high_bits
        pairs = np.stack(subfactors[: 1 + format.has_offsets], -1).reshape(*rows, -1)
        leaves = Leaves(
            plane(units, low),
            scales,
            offsets if format.has_offsets else None,
            plane(units >> low, high) if high else None,
            pairs.view(np.uint8) if format.subscales else None,
        )
        self.q = jax_gemv.QuantizedMatrix._from_leaves(leaves, format, group_size, length)

    def permute(self, rng):
        """Gives each matrix an act-order of its own."""
        *stack, _, length = self.weights.shape
        order = rng.permuted(np.broadcast_to(np.arange(length), (*stack, 1, length)), axis=-1)
        inverse = np.argsort(order, -1)
        self.weights, self.sizes = (
            np.take_along_axis(w, inverse, -1) for w in (self.weights, self.sizes)
        )
        leaves = self.q._leaves()._replace(permutation=order.astype(np.int32))
        format = formats.FORMATS[self.q.format]
        self.q = self.q._from_leaves(leaves, format, self.q.group_size, length)
        self.group = length  # For the bound on x, any two columns may now share a group.
        return self

    def _spread(self, per_group):
        return np.repeat(per_group, self.group, axis=-1)

    def largest(self, values):
        """Each element replaced by the largest of its group, as the bound by groups has it."""
        starts = np.arange(0, values.shape[-1], self.group)
        largest = np.maximum.reduceat(np.abs(wide(values)), starts, axis=-1)
        return self._spread(largest)[..., : values.shape[-1]]

    def assert_matvec(self, got, x, key=...):
        magnitude = matvec(
            self.sizes[key], self.largest(np.nan_to_num(wide(x), posinf=0, neginf=0))
        )
        assert_within_bound(got, matvec(self.weights[key], x), magnitude)
        assert_small_outputs(got, self.weights[key], x)

    def assert_vecmat(self, got, x, key=...):
        weights, sizes = (np.swapaxes(w[key], -1, -2) for w in (self.weights, self.sizes))
        assert_within_bound(got, matvec(weights, x), matvec(sizes, np.abs(wide(x))))
        assert_small_outputs(got, weights, x)
