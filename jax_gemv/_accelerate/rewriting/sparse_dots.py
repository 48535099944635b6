"""Takes the products of JAX's `BCOO` and `BCSR` matrices."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_gemv._accelerate.rewriting.scope import Scope
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._sparse.operation import OTHER_LAYOUT, Sparse, multiply
from jax_gemv._util.jax_internals import aval_of

PRIMITIVES = ("bcoo_dot_general", "bcsr_dot_general")
"""By their names, since JAX's sparse module is slow to import."""


def take(eqn: JaxprEqn, scope: Scope) -> None:
    """Adds our product in the place of `eqn`, or raises `NoKernel`."""
    *leaves, x = eqn.invars
    (summed, x_summed), (batch, x_batch) = eqn.params["dimension_numbers"]
    info, count, is_compressed = eqn.params["lhs_spinfo"], len(batch), len(leaves) == 3
    shapes = [aval_of(leaf).shape for leaf in leaves]
    # Under `vmap`, JAX gives a shared matrix batch dimensions in which its leaves have size 1.
    is_shared = tuple(batch) == tuple(range(count)) and all(
        s[:count] == (1,) * count for s in shapes
    )
    is_plain = len(info.shape) == count + 2 and len(shapes[0]) == count + 1
    if not (is_shared and is_plain and (is_compressed or shapes[1][-1] == 2)):
        raise NoKernel(OTHER_LAYOUT)
    if len(summed) != 1:
        raise NoKernel("it isn't summed along one axis")
    dtype = aval_of(eqn.outvars[0]).dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise NoKernel(f"no kernel gives {dtype}")
    if any(explicit_axes(aval_of(atom).sharding.mesh) for atom in eqn.invars):
        raise NoKernel("the program is split over devices")
    if any(aval_of(atom).manual_axis_type.varying for atom in eqn.invars):
        raise NoKernel("JAX's sparse products lose track of what varies under shard_map")
    op = Sparse(
        None, None, info.shape[count:], is_compressed, summed[0] == count, info.indices_sorted
    )
    if not is_compressed and not count:
        op, leaves = _as_stored(op, leaves, scope)
    static = op, tuple(x_batch), x_summed[0], dtype
    scope.emit(eqn, _product, static, x, *leaves)


def _as_stored(op: Sparse, leaves: list[Any], scope: Scope) -> tuple[Sparse, list[Any]]:
    """The matrix from which JAX made these coordinates, so that they needn't be written out."""
    if (step := scope.makers.get(id(leaves[1]))) is None:
        return op, leaves
    if step.primitive.name == "bcoo_transpose" and step.params["permutation"] == (1, 0):
        op = replace(op, shape=op.shape[::-1], transposed=not op.transposed, is_sorted=False)
        values = step.invars[0] if leaves[0] is step.outvars[0] else leaves[0]
        return _as_stored(op, [values, step.invars[1]], scope)
    # The transpose of a BCSR's product is that of a BCOO.
    rows = scope.makers.get(id(step.invars[0])) if step.primitive.name == "stack" else None
    if rows is not None and rows.params.get("name") == "_csr_to_coo" and len(rows.invars) == 2:
        indices, indptr = rows.invars
        is_whole = step.invars[0] is rows.outvars[0] and step.params["axis"] == 1
        has_columns = any(step.invars[1] is atom for atom in (indices, *rows.outvars[1:]))
        if is_whole and has_columns and aval_of(indptr).shape == (op.shape[0] + 1,):
            return replace(op, is_compressed=True), [leaves[0], indices, indptr]
    return op, leaves


def _product(static: Any, x: jax.Array, *leaves: jax.Array) -> jax.Array:
    """The result's axes are those of the batch, the matrix's other one, and then x's others."""
    op, batch, summed, dtype = static
    values, *indices = (leaf.reshape(leaf.shape[len(batch) :]) for leaf in leaves)
    x = jnp.moveaxis(x, (*batch, summed), (*range(len(batch)), -1))
    return jnp.moveaxis(multiply(op, values, x, indices, dtype), -1, len(batch))
