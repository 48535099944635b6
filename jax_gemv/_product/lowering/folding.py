"""Reads a transposed, conjugated or widened matrix at its source: XLA fuses nothing into us."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._product.form import KERNEL_TYPES, Form, sum_dtype, without
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._util.jax_internals import (
    Broadcast,
    Conjugate,
    FloatCast,
    Transpose,
    before_reshapes,
    producer,
)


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
        elif isinstance(step, FloatCast) and cast_can_be_skipped(step.dtype, aval.dtype, x):
            aval = aval.update(dtype=step.dtype)
        else:
            break
        a = step.operand
    return a, aval, form


def unreshaped(a: Any, aval: Any, form: Form) -> tuple[Any, Any, tuple[int, ...], Form]:
    """The array that a lowering's matrix is a reshape or a broadcast of, and its type.

    It also returns the shape in which to read that array, and the same product on it. A reshape is
    free, unless the array is updated in place, as a cache is. XLA then fuses the two steps, and
    copies the whole array for that.
    """
    shape, (a, stored) = aval.shape, before_reshapes(a)
    step = producer(a, False)
    if isinstance(step, Broadcast) and [n for n in stored if n != 1] == [
        n for n in shape if n != 1
    ]:
        letters = iter(axis for axis, size in zip(form.axes.a, shape, strict=True) if size != 1)
        named = {i: next(letters) for i, size in enumerate(stored) if size != 1}
        repeated = "".join(named[i] for i in step.repeated)
        if _are_batch_axes(repeated, form):
            sizes = dict(zip(form.axes.a, shape, strict=True))
            form = form.with_axes(a=without(form.axes.a, repeated))
            shape, (a, stored) = tuple(map(sizes.get, form.axes.a)), before_reshapes(step.operand)
    return a, aval.update(shape=stored, sharding=aval.sharding.update(spec=jax.P())), shape, form


def _are_batch_axes(axes: str, form: Form) -> bool:
    """Whether the vectors and the result have them too, so that the matrix can do without."""
    special = form.cutoff + (form.symmetry.axes if form.symmetry else "") + (form.axes.index or "")
    return all(axis in form.axes.x and axis in without(form.out_axes, special) for axis in axes)
