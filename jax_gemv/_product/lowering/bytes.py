"""Shows the kernels an int8 or uint8 array as quantized codes whose scales are all 1."""

import jax.numpy as jnp

from jax_gemv._product.form import BYTES, Form, Operands
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._weights.formats import BLOCK, FORMATS


def as_codes(operands: Operands, form: Form) -> tuple[Operands, Form]:
    """Any other product stays as it is. All the matrices of a stack share one column of scales."""
    a = operands.a
    if (
        form.format
        or a.dtype.name not in BYTES
        or not jnp.issubdtype(operands.x.dtype, jnp.floating)
    ):
        return operands, form
    if len(a.shape) < 2 or a.shape[-1] % BLOCK:
        raise NoKernel(f"{a.dtype} rows need a multiple of {BLOCK} weights, not {a.shape[-1]}")
    factors = {"scales": jnp.ones((a.shape[-2], 1), jnp.bfloat16)}
    if FORMATS[a.dtype.name].has_offsets:
        factors["offsets"] = jnp.zeros_like(factors["scales"])
    form = form.with_axes(**dict.fromkeys(factors, form.axes.a[-2:]))
    return operands._replace(**factors), form.replace(format=a.dtype.name, symmetry=None)
