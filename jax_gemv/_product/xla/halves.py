"""A quantized product's dot in 16 bits, which a GPU runs on its tensor cores.

f16 has TF32's ten bits of mantissa, but little range. So each vector, and each output's weights,
are first scaled by the power of two that brings their largest to the top of that range.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._product.form import Form, Operands, align, only, without
from jax_gemv._product.precision import accuracy, is_algorithm
from jax_gemv._runtime.devices import Device, Gpu, Other
from jax_gemv._util.exponents import exponent_of, power_of_two, shifted

TOP = 14
"""The exponent that the largest value gets. With f16's own largest, it could round to infinity."""


def half_type(operands: Operands, form: Form, device: Device | None) -> np.dtype | None:
    """The type that both sides are rounded to, or None if they keep their bits."""
    is_gpu = isinstance(device, Gpu) or (isinstance(device, Other) and device.is_cuda)
    is_allowed = not is_algorithm(form.precision) and accuracy(form.precision) == "one_pass"
    if not (is_gpu and is_allowed and form.format):
        return None
    halves = {"float32": np.float16, "float16": np.float16, "bfloat16": jnp.bfloat16}
    return np.dtype(halves[name]) if (name := operands.x.dtype.name) in halves else None


def to_half(values: jax.Array, axes: str, form: Form) -> tuple[jax.Array, Callable[..., jax.Array]]:
    """One side in f16, and a function that takes its scales out of the sums again.

    That function first multiplies the sums by 2 to the power of its second argument.
    """
    values = values.astype(np.float32)
    summed = tuple(axes.index(axis) for axis in without(axes, form.out_axes))
    largest = jnp.max(jnp.where(jnp.isfinite(values), jnp.abs(values), 0), summed, initial=0)
    exponent = jnp.maximum(exponent_of(largest) - TOP, np.finfo(np.float32).minexp)
    kept = only(axes, form.out_axes)

    def unscaled(sums: jax.Array, shift: int) -> jax.Array:
        return shifted(sums, align(exponent, kept, form.out_axes) + shift)

    return (values * align(power_of_two(-exponent, np.float32), kept, axes)).astype(
        np.float16
    ), unscaled
