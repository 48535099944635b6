"""A product whose matrix is scaled, without the scaled matrix and without losing its range.

`(a / s) @ x` may be an ordinary number where `a @ x` overflows, and where `x / s` underflows. So
the scalars' product is split into a mantissa and a power of two. Each vector takes as much of that
power as it has room for, which rounds nothing, and the result takes the rest. The terms of the sum
then lie between the unscaled terms and the true ones.

This looks at the values of `x`, so it isn't linear, and can be done only while lowering.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._product.form import GAINS, Form, Operands, align, cast, counting, only, product_dtype
from jax_gemv._product.sharding.explicit import in_auto_mode
from jax_gemv._product.sharding.shards import Run
from jax_gemv._product.xla.reference import unfinished, within_rows
from jax_gemv._util.exponents import exponent_of, power_of_two, shifted, size_of

_HEADROOM = 26
"""Derived: millions of terms can be added up if each is so many powers of two below the largest."""


def _joined(operands: Operands, form: Form, axes: str) -> tuple[jax.Array, jax.Array]:
    """The gains' product along these axes: a mantissa with a size from 1 to 2, and an exponent."""
    dtype = product_dtype(operands, form)
    mantissa, exponent = jnp.ones((1,) * len(axes), dtype), jnp.zeros((1,) * len(axes), np.int32)
    for name, gain in operands.group(GAINS).items():
        gain = align(gain, getattr(form.axes, name), axes).astype(dtype)
        own = exponent_of(gain)
        if name in form.divisors:
            mantissa, exponent = mantissa / shifted(gain, -own), exponent - own
        else:
            mantissa, exponent = mantissa * shifted(gain, -own), exponent + own
    own = exponent_of(mantissa)
    return shifted(mantissa, -own), exponent + own


def _vectors_share(operands: Operands, form: Form, exponent: jax.Array) -> jax.Array:
    """How much of `exponent` each vector takes. A small one needs none to avoid an overflow."""
    info, sizes = jnp.finfo(product_dtype(operands, form)), size_of(operands.x)
    if operands.rows is not None and form.cutoff in form.axes.x:
        sizes, _ = within_rows(sizes, form.axes.x, operands, form)
    summed = [i for i, axis in enumerate(form.axes.x) if axis not in form.out_axes]
    largest = jnp.where(jnp.isfinite(sizes), sizes, 0).max(summed, initial=0)
    top = exponent_of(largest.astype(info.dtype)) + 1
    least = jnp.clip(-_HEADROOM - top, info.minexp, 0)
    most = jnp.clip(info.maxexp - _HEADROOM - top, 0, info.maxexp - 1)
    return jnp.clip(exponent, least, most)


def _zero_where_unread(out: jax.Array, form: Form, rows: jax.Array) -> jax.Array:
    """Rows that aren't read count as 0, even beside an infinite gain."""
    first: Any = 0
    if form.cutoff in form.out_axes:
        first = counting(out.shape[form.out_axes.index(form.cutoff)], form.cutoff, form.out_axes)
    return jnp.where(first < align(rows, form.axes.rows, form.out_axes), out, 0)


def with_gains(run: Run, operands: Operands, form: Form, sharding: Any) -> jax.Array:
    """Calls `run` with no gains among the operands. `sharding` is the result's."""
    kept, dtype = only(form.axes.x, form.out_axes), product_dtype(operands, form)
    x_dtype = jnp.bfloat16 if operands.x.dtype == jnp.bfloat16 and dtype == np.float32 else dtype
    # The matrix is left out of what goes through `in_auto_mode`, and only its type is needed.
    a = jax.ShapeDtypeStruct(operands.a.shape, operands.a.dtype)
    given = operands._replace(x=operands.x.astype(x_dtype)).group(("x", "rows", *GAINS))

    def shifted_vectors(given: dict[str, jax.Array]) -> jax.Array:
        small = Operands(a, **given)
        share = _vectors_share(small, form, _joined(small, form, kept)[1])
        return small.x * align(power_of_two(share, x_dtype), kept, form.axes.x)

    def rescaled(total: jax.Array, given: dict[str, jax.Array]) -> jax.Array:
        small = Operands(a, **given)
        mantissa, exponent = _joined(small, form, kept)
        rest = align(exponent - _vectors_share(small, form, exponent), kept, form.out_axes)
        out = cast(shifted(total, rest) * align(mantissa, kept, form.out_axes), form.out_dtype)
        return out if small.rows is None else _zero_where_unread(out, form, small.rows)

    x = in_auto_mode(shifted_vectors, jax.typeof(operands.x).sharding, given)
    bare = operands.without(GAINS)._replace(x=x)
    total = run(*unfinished(bare, form.without(GAINS).replace(divisors=())))
    return in_auto_mode(rescaled, sharding, total, given)
