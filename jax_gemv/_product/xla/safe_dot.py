"""The one place where a `dot_general` is handed to XLA, so that bf16 is summed in f32.

Before JAX 0.12, XLA leaves a CPU dot's operands in bf16 when its matrix library can take them. A
later pass may still swap them, to absorb a transpose of the result, or one that XLA made itself to
merge axes. The library takes no left operand whose first axis is summed, so that dot falls to a
routine that fails if it is asked for f32, and on 0.11 sums in bf16 if not. The transpose may lie
anywhere downstream, and barriers don't stop XLA's own, so the operands are widened instead.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemv._runtime.devices import Device, is_cpu, is_exported
from jax_gemv._util import jax_internals

_ROUNDS_TO_BF16 = lax.DotAlgorithmPreset.BF16_BF16_F32


def needs_care(lhs: Any, rhs: Any, precision: Any, device: Device | None = None) -> bool:
    """Whether a faulty XLA may get this dot in bf16. An export may be run by any release."""
    if jax_internals.MULTIPLIES_BF16_IN_PLACE and not is_exported(device):
        return False
    if device is None and jax.default_backend() != "cpu":
        return False  # A choice by platform would be a `cond`, which costs memory in a gradient.
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision == _ROUNDS_TO_BF16
    dtypes = lhs.dtype, rhs.dtype
    is_wide = any(jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 2 for dtype in dtypes)
    return jnp.bfloat16 in dtypes and not is_wide


def shielded(x: jax.Array, device: Device) -> jax.Array:
    """Vectors that we may transpose, without that reaching a dot of the user's that made them."""
    is_safe = jax_internals.MULTIPLIES_BF16_IN_PLACE or not is_cpu(device) or x.ndim < 2
    return x if is_safe else lax.optimization_barrier(x)


def safe_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any,
    device: Device | None = None,
) -> jax.Array:
    """`lax.dot_general`. `device` is None while it isn't known."""
    dot = functools.partial(
        lax.dot_general, dimension_numbers=dimension_numbers, out_sharding=out_sharding
    )
    as_given = functools.partial(
        dot, precision=precision, preferred_element_type=preferred_element_type
    )
    if not needs_care(lhs, rhs, precision, device):
        return as_given(lhs, rhs)
    dtype = jax.eval_shape(as_given, lhs, rhs).dtype
    wide = np.dtype(np.float32 if dtype.itemsize < 4 else dtype)

    def widened(*sides: jax.Array) -> jax.Array:
        if precision == _ROUNDS_TO_BF16:
            sides = tuple(side.astype(jnp.bfloat16) for side in sides)
        lhs, rhs = (side.astype(wide) for side in sides)
        return dot(lhs, rhs, precision=lax.Precision.HIGHEST).astype(dtype)

    if device is None or (is_cpu(device) and not is_exported(device)):
        return widened(lhs, rhs)
    return lax.platform_dependent(lhs, rhs, cpu=widened, default=as_given)
