"""Products on a matrix whose columns are stored in another order. The vectors move instead."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_gemv._product.form import Form, Operands, align, without
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._product.xla.reference import finish, pick, unfinished
from jax_gemv._weights.codes import stored_columns


def in_stored_order(
    run: Callable[[Operands, Form], jax.Array], operands: Operands, form: Form
) -> jax.Array:
    """Calls `run` with no permutation among the operands."""
    column = form.axes.a[-1]
    order, axes = operands.permutation[..., 0, :], form.axes.a[:-2] + column
    if form.sizes(operands)[column] != order.shape[-1]:
        raise NoKernel("the block cuts through columns that act-order has scattered")
    if form.cutoff == column:
        raise NoKernel("rows counts columns that act-order has scattered")
    if operands.index is not None:
        order, axes = pick(order, axes, operands.index, form.axes.index)
    operands, form = operands._replace(permutation=None), form.with_axes(permutation=None)

    def gather(vectors: jax.Array, places: jax.Array, every: str) -> jax.Array:
        places = align(places, axes, every)
        return jnp.take_along_axis(vectors, places, every.index(column), mode="clip")

    if column in form.axes.x:
        every = without(axes, form.axes.x) + form.axes.x
        x = gather(align(operands.x, form.axes.x, every), order, every)
        return run(operands._replace(x=x), form.with_axes(x=every))
    if without(axes, form.out_axes):
        raise NoKernel("it sums over matrices whose columns are in different orders")
    total = run(*unfinished(operands, form))
    return finish(gather(total, stored_columns(order), form.out_axes), operands, form)
