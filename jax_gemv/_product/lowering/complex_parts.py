"""Turns a complex product into a real one with two real vectors, which the kernels have.

A complex matrix lies in memory as a real one of twice the width. Along its rows, (re, -im, ...) and
(im, re, ...) give the result's two parts. Down its columns, the parts of `x` each give a complex
result, and those are added. A real matrix simply takes the parts of `x` as two vectors.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemv._product.form import PAIR, PART, Form, Operands, align, product_dtype, without
from jax_gemv._product.reinterpreted import Reinterpreted
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._product.xla.reference import finish, unfinished

Join = Callable[[jax.Array], jax.Array]


def conjugate_if(condition: bool, array: jax.Array) -> jax.Array:
    return array.conj() if condition else array


def _from_pair(pair: jax.Array) -> jax.Array:
    return lax.complex(pair[0], pair[1])


def from_columns(sums: jax.Array, conjugated: bool) -> jax.Array:
    """The result from `sums[part of x, ..., part of the weight]`."""
    sign = -1 if conjugated else 1
    real = sums[0, ..., 0] - sign * sums[1, ..., 1]
    return lax.complex(real, sums[1, ..., 0] + sign * sums[0, ..., 1])


def _with_complex_matrix(operands: Operands, form: Form) -> tuple[Operands, Form, Join]:
    x, last = operands.x, form.axes.a[-1]
    if last in form.axes.x and last in form.out_axes:
        raise NoKernel("a batch axis is the matrix's last, so a kernel would need a copy")
    if form.cutoff == last:
        operands = operands._replace(rows=2 * jnp.clip(operands.rows, 0, operands.a.shape[-1]))
    operands, real = (
        operands._replace(a=Reinterpreted.in_parts(operands.a)),
        form.with_axes(a=form.axes.a + PART),
    )
    real = real.replace(conjugated=False)
    if last not in form.axes.x:
        real = real.with_axes(x=PAIR + form.axes.x)
        real = real.replace(out_axes=real.out_axes + PART, out_shape=(*real.out_shape, 2))
        operands = operands._replace(x=jnp.stack([x.real, x.imag]))
        return operands, real, lambda sums: from_columns(sums, form.conjugated)

    # `cpu_symmetric` needs the two vectors of a pair to be neighbours, and reads no conjugates.
    others = without(form.axes.x, last)
    x = conjugate_if(form.conjugated, align(x, form.axes.x, others + last))
    pair = [jnp.stack([x.real, -x.imag], -1), jnp.stack([x.imag, x.real], -1)]
    real = real.with_axes(x=others + PAIR + last + PART)
    operands = operands._replace(x=jnp.stack(pair, len(others)))
    return operands, real, lambda pair: conjugate_if(form.conjugated, _from_pair(pair))


def as_real(operands: Operands, form: Form) -> tuple[Operands, Form, Join]:
    """A real product, and the function that makes this one's result from that one's."""
    dtype: Any = product_dtype(operands, form)
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        return operands, form, lambda out: out
    bare, real = unfinished(operands._replace(x=operands.x.astype(dtype)), form)
    join: Join = _from_pair
    if bare.a.dtype.kind == "c":
        bare, real, join = _with_complex_matrix(bare, real)
    else:
        bare = bare._replace(x=jnp.stack([bare.x.real, bare.x.imag]))
        real = real.with_axes(x=PAIR + real.axes.x)
    real = real.replace(
        out_axes=PAIR + real.out_axes,
        out_shape=(2, *real.out_shape),
        out_dtype=jnp.finfo(dtype).dtype,
    )
    return bare, real, lambda out: finish(join(out), operands, form)
