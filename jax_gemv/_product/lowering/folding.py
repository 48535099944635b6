"""Reads a transposed, conjugated or widened matrix at its source: XLA fuses nothing into us."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._product.form import KERNEL_TYPES, Form, sum_dtype
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._util.jax_internals import Conjugate, Transpose, before_reshapes, producer


def cast_can_be_skipped(before: np.dtype, after: np.dtype, x: np.dtype) -> bool:
    """Whether a product is the same without this cast of its matrix: no rounding, the same sums."""
    if not {before.name, after.name} <= set(KERNEL_TYPES):
        return False
    narrow, wide = jnp.finfo(before), jnp.finfo(after)
    is_exact = narrow.dtype == wide.dtype or narrow.bits < wide.bits
    stays_complex = before.kind != "c" or after.kind == "c"
    return is_exact and stays_complex and sum_dtype(before, x) == sum_dtype(after, x)


def fold(a: Any, aval: Any, x: np.dtype, form: Form) -> tuple[Any, Any, Form]:
    """The source of a lowering's matrix, its type, and the same product on it."""
    while (step := producer(a, bool(explicit_axes(aval.sharding.mesh)))) is not None:
        if isinstance(step, Transpose):
            axes, form = form.axes.a, form.transposed(step.permutation)
            order = [axes.index(axis) for axis in form.axes.a]
            spec = jax.P(*(aval.sharding.spec.partitions[i] for i in order))
            shape = tuple(aval.shape[i] for i in order)
            aval = aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))
        elif isinstance(step, Conjugate):
            form = form.replace(conjugated=not form.conjugated)
        elif cast_can_be_skipped(step.dtype, aval.dtype, x):
            aval = aval.update(dtype=step.dtype)
        else:
            break
        a = step.operand
    return a, aval, form


def unreshaped(a: Any, aval: Any) -> tuple[Any, Any]:
    """The array that a lowering's matrix is a reshape of, and its type.

    A reshape is free, unless the array is updated in place, as a cache is. XLA then fuses the two
    steps, and copies the whole array for that.
    """
    a, shape = before_reshapes(a)
    return a, aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()))
