"""Exact scaling of arrays by powers of two."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_EXPONENT_OF_ZERO = -(2**16)


def size_of(values: jax.Array) -> jax.Array:
    """Within a factor of two of the modulus, which itself could overflow."""
    if not jnp.iscomplexobj(values):
        return abs(values)
    return jnp.maximum(abs(values.real), abs(values.imag))


def exponent_of(values: jax.Array) -> jax.Array:
    """That of the power of two at or below each size."""
    size = size_of(values)
    info = jnp.finfo(size.dtype)
    biased = (lax.bitcast_convert_type(size, f"int{info.bits}") >> info.nmant).astype(np.int32)
    return jnp.where(biased == 0, _EXPONENT_OF_ZERO, biased - (info.maxexp - 1))


def power_of_two(exponent: jax.Array, dtype: Any) -> jax.Array:
    """Exact, and clamped to the normal numbers."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
    bits = biased.astype(f"int{info.bits}") << info.nmant
    return lax.bitcast_convert_type(bits, info.dtype).astype(dtype)


def shifted(values: jax.Array, exponent: jax.Array) -> jax.Array:
    """`values * 2**exponent`, in two steps, since the power itself may be out of range."""
    half = exponent // 2
    return values * power_of_two(half, values.dtype) * power_of_two(exponent - half, values.dtype)
