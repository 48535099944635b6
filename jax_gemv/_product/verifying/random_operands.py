"""Random matrices of any format, made in little more memory than they take."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.codes import Leaves, pack
from jax_gemv._weights.formats import BLOCK, FORMATS, Format
from jax_gemv._weights.quantized_matrix import QuantizedMatrix

COMPLEX = {"complex64": "float32", "complex128": "float64"}
"""Each complex type, and the format that the kernels read it as."""
TYPES = (*FORMATS, *COMPLEX)
DRAWN = 100_003
"""How many values are drawn, and then repeated. It is prime, so that no two rows are alike."""
LARGEST = 1 / 8
"""The size of a weight: small enough that no sum overflows an f16 result."""
LARGEST_SUBSCALE = 15
"""Every GGUF type can hold this, so that peers can be given the same weights."""


def host_floats(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    values = rng.uniform(-LARGEST, LARGEST, min(math.prod(shape), DRAWN))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.permutation(values)
    return np.resize(values.astype(jnp.dtype(dtype)), shape)


def random_floats(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.block_until_ready(jnp.asarray(host_floats(rng, shape, dtype)))


def host_leaves(
    rng: np.random.Generator, format: Format, shape: tuple[int, ...], span: int, scale_dtype: Any
) -> Leaves:
    assert format.code_range is not None
    *rows, length = shape
    count = BLOCK * min(math.prod(shape) // BLOCK, DRAWN // BLOCK | 1)
    codes: Any = rng.integers(*format.code_range, count, np.int16, endpoint=True)
    if format.name == "float8_e4m3fn":
        codes = codes.astype(jnp.float8_e4m3fn)
    low, high = pack(codes, format)

    def leaf(values: Any, columns: int) -> np.ndarray | None:
        return None if values is None else np.resize(values, (*rows, columns))

    values = format.table or format.code_range
    reach = format.unit * max(map(abs, values)) * (LARGEST_SUBSCALE if format.subscales else 1)
    scales: Any = rng.uniform(0.5, 1, count // BLOCK) * LARGEST / reach
    offsets = -scales * format.code_range[1] / 2 if format.has_offsets else None
    if format.exponent_scales:
        scales, scale_dtype = np.round(np.log2(scales)) + 127, np.uint8
    subscales = None
    if format.subscales:
        subscales = rng.integers(1, LARGEST_SUBSCALE, count // BLOCK, endpoint=True)
        subscales = subscales.astype(jnp.dtype(format.subscales)).view(np.uint8)
        subscales = subscales.repeat(2 if format.has_offsets else 1)
    scales, offsets = jax.tree.map(lambda f: f.astype(jnp.dtype(scale_dtype)), (scales, offsets))
    return Leaves(
        leaf(low, length * format.packing.low_bits // 8),
        leaf(scales, length // span),
        leaf(offsets, length // span),
        leaf(high, length * format.packing.high_bits // 8),
        leaf(subscales, length // (format.group_size or span) * (2 if format.has_offsets else 1)),
    )


def stored_length(format: str, length: int, group_size: int | None) -> tuple[int, int]:
    """A quantized row's length with its padding, and the weights under each float scale."""
    kind = FORMATS[format]
    if kind.span and length % kind.span:
        raise ValueError(f"{format} needs rows of a multiple of {kind.span} weights, not {length}.")
    span = kind.span or group_size or length + -length % BLOCK
    return length + -length % span, span


def random_matrix(
    rng: np.random.Generator,
    format: str,
    shape: tuple[int, ...],
    group_size: int | None = None,
    scale_dtype: Any = None,
) -> Any:
    """An array or a `QuantizedMatrix`, with the groups along its last axis.

    Args:
        group_size: The weights under a float scale, unless the format's name fixes that.
        scale_dtype: By default, f16 as in GGUF's files, and bf16 as `quantize` gives the others.
    """
    if format in COMPLEX or not (kind := FORMATS[format]).quantized:
        return random_floats(rng, shape, format)
    stored, span = stored_length(format, shape[-1], group_size)
    scale_dtype = scale_dtype or (np.float16 if kind.group_size else jnp.bfloat16)
    leaves = host_leaves(rng, kind, (*shape[:-1], stored), span, scale_dtype)
    leaves = jax.block_until_ready(jax.tree.map(jnp.asarray, leaves))
    return QuantizedMatrix._from_leaves(leaves, kind, group_size, shape[-1])
