"""The same product in plain JAX: the `xla` kernel, and the source of the weights' gradients."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemv._product.form import (
    EPILOGUE,
    GAINS,
    STACK,
    WEIGHTS,
    Form,
    Operands,
    align,
    cast,
    counting,
    only,
    product_dtype,
    without,
)
from jax_gemv._product.precision import Unasked, is_algorithm
from jax_gemv._product.xla.halves import TOP, half_type, to_half
from jax_gemv._product.xla.safe_dot import safe_dot
from jax_gemv._runtime.devices import Cpu, Device
from jax_gemv._weights import codes
from jax_gemv._weights.formats import FORMATS


def clamp_index(index: jax.Array, size: int) -> jax.Array:
    """A negative index wraps once, and is then clamped, as in the kernels."""
    return jnp.clip(jnp.where(index < 0, index + size, index), 0, size - 1)


def pick(stack: jax.Array, axes: str, index: jax.Array, index_axes: str) -> tuple[jax.Array, str]:
    """`stack[index]`, and its axes."""
    shared = only(axes, index_axes)
    rest = without(axes, shared + STACK)
    stack = align(stack, axes, shared + STACK + rest)
    key = [counting(stack.shape[i], axis, index_axes) for i, axis in enumerate(shared)]
    return stack[(*key, clamp_index(index, stack.shape[len(shared)]))], index_axes + rest


def _matrix(operands: Operands, form: Form) -> tuple[jax.Array, str]:
    """The dense matrix that the product reads, and its axes."""
    axes, sizes = form.axes.a, form.sizes(operands)
    if operands.index is not None:
        picked = {}
        for name, leaf in operands.group(WEIGHTS).items():
            picked[name], axes = pick(leaf, form.axes.a, operands.index, form.axes.index)
        operands = operands._replace(**picked)
    a = operands.a.conj() if form.conjugated else operands.a
    if form.format is not None:
        dtype = jnp.finfo(product_dtype(operands, form)).dtype
        with jax.named_scope("dequantize"):  # `explain` names a copy by this.
            a = codes.dequantize(operands.leaves, FORMATS[form.format], dtype)
    a = a[tuple(slice(sizes[axis]) for axis in axes)]
    for name, gain in operands.group(GAINS).items():
        own, dtype = getattr(form.axes, name), product_dtype(operands, form)
        every = without(own, axes) + axes
        a, gain = align(a, axes, every).astype(dtype), align(gain, own, every).astype(dtype)
        a, axes = a / gain if name in form.divisors else a * gain, every
    return a, axes


def within_rows(array: jax.Array, axes: str, operands: Operands, form: Form) -> tuple[Any, str]:
    """`array` with 0 from `rows` on, and its axes, which now include those of `rows`."""
    every = without(form.axes.rows, axes) + axes
    array = align(array, axes, every)
    position = counting(array.shape[every.index(form.cutoff)], form.cutoff, every)
    counts = position < align(operands.rows, form.axes.rows, every)
    return jnp.where(counts, array, jnp.zeros((), array.dtype)), every


def _dot(
    a: jax.Array,
    axes: str,
    x: jax.Array,
    form: Form,
    dtype: Any,
    swapped: bool,
    device: Device | None,
) -> jax.Array:
    batch = only(only(axes, form.axes.x), form.out_axes)
    summed = without(axes, form.out_axes)
    if a.dtype != x.dtype:
        a, x = a.astype(dtype), x.astype(dtype)
    sides = [(a, axes), (x, form.axes.x)]
    # XLA's CPU dot usually wants x on the left of a vecmat. An algorithm names each side's type.
    if axes.endswith(summed) == swapped and not is_algorithm(form.precision):
        sides.reverse()
    (lhs, left), (rhs, right) = sides
    dot_axes = batch + without(left, right) + without(right, left)
    numbers = tuple(
        ([left.index(axis) for axis in group], [right.index(axis) for axis in group])
        for group in (summed, batch)
    )
    sharding = form.out_sharding
    if sharding is not None:
        spec = dict(zip(form.out_axes, sharding.spec.partitions, strict=True))
        sharding = sharding.update(spec=sharding.spec.update(partitions=map(spec.get, dot_axes)))
    # On a CPU, XLA's own loop for one vector keeps f32's accuracy. From JAX 0.12 on, asking for
    # more selects another loop, which is several times slower and adds in one long chain.
    vectors = [size for axis, size in zip(form.axes.x, x.shape, strict=True) if axis not in axes]
    is_own_loop = isinstance(device, Cpu) and math.prod(vectors) == 1
    usual = lax.Precision.DEFAULT if is_own_loop else lax.Precision.HIGHEST
    given: Any = form.precision
    out = safe_dot(
        lhs,
        rhs,
        numbers,
        precision={None: usual, Unasked.AS_IN_XLA: lax.Precision.DEFAULT}.get(given, given),
        preferred_element_type=form.out_dtype if is_algorithm(form.precision) else dtype,
        out_sharding=sharding,
        device=device,
    )
    return align(out, dot_axes, form.out_axes).astype(dtype)


def _multiply_sum(a: jax.Array, axes: str, x: jax.Array, form: Form, dtype: Any) -> jax.Array:
    # The matrix keeps its order of axes, so that XLA fuses its reading instead of transposing it.
    every = without(form.axes.x, axes) + axes
    terms = align(a, axes, every).astype(dtype) * align(x, form.axes.x, every).astype(dtype)
    summed = tuple(every.index(axis) for axis in without(every, form.out_axes))
    return align(terms.sum(summed), only(every, form.out_axes), form.out_axes)


def unfinished(operands: Operands, form: Form) -> tuple[Operands, Form]:
    """The bare product in the type of its sums, whose result `finish` takes."""
    form = form.without(EPILOGUE).replace(out_dtype=product_dtype(operands, form), weak_type=False)
    return operands.without(EPILOGUE), form


def finish(total: jax.Array, operands: Operands, form: Form) -> jax.Array:
    """`alpha * total + beta * y`, rounded once. A zero scalar hides what it multiplies."""

    def scaled(name: str, value: jax.Array) -> jax.Array:
        scalar = align(getattr(operands, name), getattr(form.axes, name), form.out_axes)
        return jnp.where(scalar == 0, jnp.zeros((), total.dtype), scalar * value)

    if operands.alpha is not None and 0 not in operands.x.shape:
        total = scaled("alpha", total)
    if operands.y is not None:
        y = align(operands.y, form.axes.y, form.out_axes)
        total = total + scaled("beta", y.astype(total.dtype))
    return cast(total, form.out_dtype)


def reference(
    operands: Operands,
    form: Form,
    device: Device | None = None,
    *,
    multiply_sum: bool = False,
    swapped: bool = False,
    masks_matrix: bool = False,
) -> jax.Array:
    """`masks_matrix` makes the gradient of what lies beyond `rows` 0, whatever `x` holds.

    Where the dot is in f16, `x` must come from `to_half`, and the sums are `2 ** TOP` too small.
    """
    (a, axes), x, dtype = _matrix(operands, form), operands.x, product_dtype(operands, form)
    cuts_depth = operands.rows is not None and form.cutoff not in form.out_axes
    if cuts_depth or (operands.rows is not None and masks_matrix):
        a, axes = within_rows(a, axes, operands, form)
    if cuts_depth:
        x, _ = within_rows(x, form.axes.x, operands, form)
    is_bfloat16 = a.dtype == operands.x.dtype == form.out_dtype == jnp.bfloat16
    is_last_step = not multiply_sum and operands.alpha is operands.y is None
    if isinstance(device, Cpu) and is_bfloat16 and is_last_step:
        dtype = form.out_dtype  # It is summed in f32 anyway, and sooner if XLA isn't asked to.
    half = half_type(operands, form, device)
    if multiply_sum:
        total = _multiply_sum(a, axes, x, form, dtype)
    elif half is not None and half == jnp.float16:
        a, unscaled = to_half(a, axes, form)
        total = unscaled(_dot(a, axes, x, form, dtype, swapped, device), -TOP)
    else:
        a = a if half is None else a.astype(half)
        total = _dot(a, axes, x, form, dtype, swapped, device)
    if operands.rows is not None and not cuts_depth:
        total, _ = within_rows(total, form.out_axes, operands, form)
    return finish(total, operands, form)
