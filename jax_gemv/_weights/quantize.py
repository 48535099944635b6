"""`quantize`: its arguments and their limits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemv._weights.checks import (
    as_numeric,
    check_group_size,
    check_values,
    largest_size,
    matrix_axis,
    quantized_format,
)
from jax_gemv._weights.codes import nan_where
from jax_gemv._weights.formats import FORMATS, Format
from jax_gemv._weights.pieces import map_pieces
from jax_gemv._weights.quantized_matrix import QuantizedMatrix
from jax_gemv._weights.recipes import RECIPES, choose_leaves
from jax_gemv._weights.rounding import FLOAT16

_FLOAT16_SIZES = 3e-5, 3e4
"""For the largest weight under f16 scales. Derived: the first is 127, the largest code's value,
times 4 of f16's finest steps, and twice the second is still an f16."""
_FLOAT32_SIZES = 6e-36, 1e38
"""Likewise under scales with f32's range, whose finest step is its smallest normal number."""


def quantize(
    w: ArrayLike, format: DTypeLike, *, group_size: int | None = None, axis: int = -1
) -> QuantizedMatrix:
    """Chooses scales for a matrix, or a stack of them, and rounds each weight to its nearest code.

    Args:
        w: The weights. Those that aren't finite, or that the format's scales can't reach, raise;
            if they are traced, they give NaN.
        format: "int8", "int4" or "float8_e4m3fn" for `scale * code`; "uint2" to "uint8" for
            `scale * code + offset`; or GGUF's "q2_k" to "q6_k", "q5_0", "q5_1", "iq4_nl", "iq4_xs"
            or "mxfp4"; or QLoRA's "nf4". docs/quantization.md compares them.
        group_size: Weights per scale: a multiple of 32 that divides the length of `axis`. None
            gives one scale per output, for any length. GGUF's names fix their own.
        axis: The axis that products will contract: -1 for `matvec`, -2 for `vecmat`.

    Example:
        >>> w = jax.random.normal(jax.random.key(0), (256, 512))
        >>> q = jax_gemv.quantize(w, "int4", group_size=32)
        >>> q.nbytes / w.size
        0.5625
        >>> jax_gemv.quantize(w, "q4_k")
        QuantizedMatrix(q4_k[256,512], group_size=32, axis=-1, 75.8 kB)
    """
    kind = quantized_format(format)
    if kind.name not in RECIPES:
        raise ValueError(
            f"{kind.name} is read-only: load reads it, but quantize can't write it. "
            f"Use one of: {', '.join(RECIPES)}."
        )
    if isinstance(w, QuantizedMatrix):
        raise TypeError(f"w is already quantized: {w}. Pass w.dequantize() to change its format.")
    weights = as_numeric(w, "w")
    axis = matrix_axis(axis, weights.shape, "w")
    length = weights.shape[axis]
    if kind.span is not None:
        _check_fixed_groups(kind, group_size, length)
        group_size = None
    elif group_size is not None:
        check_group_size(group_size, length)
        group_size = int(group_size)
    choose = functools.partial(choose_leaves, format=kind, group_size=group_size, axis=axis)
    # What overflows f32, or is NaN, is named afterwards, which saves a pass over the weights.
    with np.errstate(over="ignore"):
        leaves, peaks = map_pieces(choose, weights, axis)
    if isinstance(weights, jax.core.Tracer):
        leaves = leaves._replace(scales=_nan_where_unfit(leaves.scales, weights, peaks, kind))
    else:
        _check_sizes(weights, peaks, kind)
    return QuantizedMatrix._from_leaves(leaves, kind, group_size, length, axis)


def _check_fixed_groups(format: Format, group_size: int | None, length: int) -> None:
    if group_size not in (None, format.group_size):
        raise ValueError(
            f"group_size is {group_size!r}, but {format.name} has groups of {format.group_size}. "
            "Leave it out."
        )
    if length % (format.span or 1):
        fitting = [name for name in RECIPES if length % (FORMATS[name].span or 1) == 0]
        raise ValueError(
            f"{format.name} needs an axis whose length is a multiple of {format.span}, not "
            f"{length}. Formats that fit: {', '.join(fitting)}."
        )


def _allowed_sizes(format: Format) -> tuple[float, float]:
    return _FLOAT16_SIZES if RECIPES[format.name].scale_type == FLOAT16 else _FLOAT32_SIZES


@jax.jit
def _largest_size(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(values), np.inf, abs(values)).max(initial=0)


def _check_sizes(weights: Any, peaks: jax.Array, format: Format) -> None:
    """Concrete weights must be within what the format's scales can reach."""
    (least, most), why = _allowed_sizes(format), ". Rescale w"
    if (least, most) == _FLOAT16_SIZES:
        why = f" for {format.name}'s f16 scales. Rescale w, or use int4, int8 or uint2 to uint8"
    # The peaks are traced where a traced function closes over the weights. They are f32, so they
    # are 0 for weights that only f64 holds.
    largest = 0 if isinstance(peaks, jax.core.Tracer) else jax.device_get(_largest_size(peaks))
    largest = float(largest) or largest_size(weights)
    if not largest <= most:
        check_values(weights, "w", -most, most, f"finite, and at most {most:g} in size{why}")
    if 0 < largest < least:
        raise ValueError(f"w's largest size is {largest:g}, but must be at least {least:g}{why}.")


@functools.partial(jax.jit, static_argnames="format")
def _nan_where_unfit(
    scales: jax.Array, weights: jax.Array, peaks: jax.Array, format: Format
) -> jax.Array:
    """`_check_sizes` for traced weights: NaN in each row that is too large, or in every row."""
    least, most = _allowed_sizes(format)
    largest = _largest_size(lax.stop_gradient(weights) if weights.dtype == np.float64 else peaks)
    is_too_small = (largest > 0) & (largest < least)
    return nan_where(is_too_small | ~(abs(peaks) <= most), scales)
