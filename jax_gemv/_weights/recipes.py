"""How `quantize` chooses the leaves of each format that it writes."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemv._weights.codes import Leaves, pack
from jax_gemv._weights.formats import Format
from jax_gemv._weights.rounding import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    POWERS_OF_TWO,
    ScaleType,
    nearest_code,
)
from jax_gemv._weights.scale_search import (
    Factors,
    covering,
    fit_scales,
    fit_scales_and_offsets,
    fit_subscales,
    peak_of,
)


@dataclass(frozen=True)
class Recipe:
    scale_type: ScaleType
    trials: tuple[Any, ...] = ()
    """Where the search starts. With none, the scales just cover the weights."""
    subscale_range: tuple[int, int] | None = None
    """What GGUF's bits hold, though we store a byte."""


def _pairs(*steps: float) -> tuple[tuple[float, ...], ...]:
    return tuple(itertools.product(steps, repeat=2))


_FULL_RANGE = _pairs(0)
_NON_LINEAR = (-127, -139, -115, -103, 113, 125, 101)

# Each trial is a pass over the weights. They were chosen by measurement on SmolLM2's, for less
# error than llama.cpp's quantizer in about its time, or less.
RECIPES = {
    "int8": Recipe(BFLOAT16),
    "uint8": Recipe(BFLOAT16),
    "float8_e4m3fn": Recipe(BFLOAT16),
    "int4": Recipe(BFLOAT16, (-8,)),
    **{f"uint{bits}": Recipe(BFLOAT16, _FULL_RANGE) for bits in range(2, 8)},
    "nf4": Recipe(BFLOAT16, (1, -1, 1.1, -1.1)),
    "q5_0": Recipe(FLOAT16, (-16, 15)),
    "q5_1": Recipe(FLOAT16, _FULL_RANGE),
    "iq4_nl": Recipe(FLOAT16, _NON_LINEAR),
    "mxfp4": Recipe(POWERS_OF_TWO, (8, 4)),
    "q2_k": Recipe(FLOAT16, _pairs(0, 0.4, 0.8), (0, 15)),
    "q3_k": Recipe(FLOAT16, (-4, -4.5, -3.5, 3), (-32, 31)),
    "q4_k": Recipe(FLOAT16, _pairs(0, 0.4, -0.4), (0, 63)),
    "q5_k": Recipe(FLOAT16, _pairs(0, 0.4, -0.4), (0, 63)),
    "q6_k": Recipe(FLOAT16, (-32, -31, -30, -29, -28, -27, -32.5, -31.5), (-128, 127)),
    "iq4_xs": Recipe(FLOAT16, _NON_LINEAR, (-32, 31)),
}


def _search(groups: jax.Array, format: Format, stored: ScaleType) -> Factors:
    trials = RECIPES[format.name].trials
    if not trials or not groups.size:
        return covering(groups, format, stored)
    fit = fit_scales_and_offsets if format.has_offsets else fit_scales
    return fit(groups, format, stored, trials)


def _stored(factors: jax.Array, scale_type: ScaleType) -> jax.Array:
    if scale_type == POWERS_OF_TWO:
        return (lax.bitcast_convert_type(factors, np.uint32) >> 23).astype(np.uint8)
    return factors.astype(np.float16 if scale_type == FLOAT16 else jnp.bfloat16)


def choose_leaves(
    w: jax.Array, format: Format, group_size: int | None, axis: int
) -> tuple[Leaves, jax.Array]:
    """The leaves, and each row's largest weight, which the search finds on its way."""
    # Two programs, since in one XLA fuses the rounding into the packing, and vectorizes neither.
    leaves, peaks = _unpacked_leaves(w, format, group_size, axis)
    codes, high_bits = _pack(leaves.codes, format)
    return leaves._replace(codes=codes, high_bits=high_bits), peaks


_pack = jax.jit(pack, static_argnums=1)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _unpacked_leaves(
    w: jax.Array, format: Format, group_size: int | None, axis: int
) -> tuple[Leaves, jax.Array]:
    recipe = RECIPES[format.name]
    rows = jnp.swapaxes(lax.stop_gradient(w).astype(np.float32), axis, -1)
    *outer, length = rows.shape
    count = max(length // (format.span or group_size or length or 1), 1)

    subscales = None
    if recipe.subscale_range is None:
        groups = rows.reshape(*outer, count, length // count)
        factors = floats = _search(groups, format, recipe.scale_type)
    else:
        assert format.group_size is not None
        per_span = length // count // format.group_size
        groups = rows.reshape(*outer, count, per_span, format.group_size)
        ideal = _search(groups, format, FLOAT32)
        floats, integers = fit_subscales(groups, ideal, format, recipe.subscale_range)
        factors = jax.tree.map(jnp.multiply, floats, integers)
        pairs = jnp.concatenate(jax.tree.leaves(integers), axis=-1).astype(np.int8)
        subscales = pairs.reshape(*outer, count * per_span * pairs.shape[-1]).view(np.uint8)

    codes = nearest_code(factors.position(groups), format).reshape(rows.shape)
    scales, offsets = jax.tree.map(
        lambda factors: _stored(factors.reshape(*outer, count), recipe.scale_type), floats
    )
    peaks = peak_of(peak_of(groups).reshape(*outer, math.prod(groups.shape[len(outer) : -1])))
    return Leaves(codes, scales, offsets, subscales=subscales), peaks
