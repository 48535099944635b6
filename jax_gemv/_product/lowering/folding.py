"""Reads a transposed, conjugated or widened matrix at its source: XLA fuses nothing into us."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._product.form import BYTES, KERNEL_TYPES, Form, only, sum_dtype, without
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._util.jax_internals import (
    Conjugate,
    FloatCast,
    Respaced,
    Transpose,
    before_reshapes,
    producer,
    shape_of,
)


def cast_can_be_skipped(before: np.dtype, after: np.dtype, x: np.dtype) -> bool:
    """Whether a product is the same without this cast of its matrix: no rounding, the same sums."""
    if before.name in BYTES and after.name in KERNEL_TYPES:
        return jnp.issubdtype(x, jnp.inexact) and sum_dtype(x) == sum_dtype(after, x)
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


class Source(NamedTuple):
    """The array that an operand of a lowering is read from, on one device."""

    value: Any
    aval: Any
    strides: tuple[int, ...]
    """Of each of the operand's axes, in elements: 0 along one that repeats or has no length."""


def source_of(value: Any, aval: Any, x: np.dtype, allows: Callable[[Source], bool]) -> Source:
    """The earliest that `allows` accepts, before steps that widen, reorder, add or repeat axes.

    Most of those are free, unless the array is updated in place, as a cache is. XLA then fuses the
    two steps, and copies the whole array for that.
    """
    axes: list[int | None] = [axis if size != 1 else None for axis, size in enumerate(aval.shape)]
    aval = aval.update(sharding=aval.sharding.update(spec=jax.P()))

    def source() -> Source:
        shape, (first, stored) = shape_of(value), before_reshapes(value)
        strides = tuple(0 if axis is None else math.prod(shape[axis + 1 :]) for axis in axes)
        return Source(first, aval.update(shape=stored), strides)

    found = source()
    while (step := producer(value, False)) is not None:
        if isinstance(step, Transpose | Respaced):
            sources = step.permutation if isinstance(step, Transpose) else step.sources
            axes = [axis if axis is None else sources[axis] for axis in axes]
        elif isinstance(step, FloatCast) and cast_can_be_skipped(step.dtype, aval.dtype, x):
            aval = aval.update(dtype=step.dtype)
        else:
            break
        value = step.operand
        found = earlier if allows(earlier := source()) else found
    return found


def unreshaped(a: Any, aval: Any, x: np.dtype, form: Form) -> tuple[Source, tuple[int, ...], Form]:
    """The source of a lowering's matrix, the shape to read it in, and the same product on that."""
    sizes = dict(zip(form.axes.a, aval.shape, strict=True))
    units = "".join(axis for axis in form.axes.a if sizes[axis] == 1)
    special = form.cutoff + (form.symmetry.axes if form.symmetry else "") + (form.axes.index or "")
    batch = without(only(form.axes.x, form.out_axes), special)

    def stored_axes(source: Source) -> str:
        strides = dict(zip(form.axes.a, source.strides, strict=True))
        long = "".join(sorted(filter(strides.get, strides), key=lambda axis: -strides[axis]))
        is_in_order = long == only(form.axes.a, long)
        return only(form.axes.a, long + units) if is_in_order else units + long

    def allows(source: Source) -> bool:
        """The matrix can do without an axis that the vectors and the result have."""
        axes = stored_axes(source)
        is_as_written = axes == form.axes.a and source.aval.dtype == aval.dtype
        return is_as_written or not (form.kernel or without(form.axes.a, axes + batch))

    source = source_of(a, aval, x, allows)
    axes = stored_axes(source)
    return source, tuple(sizes[axis] for axis in axes), form.with_axes(a=axes)
