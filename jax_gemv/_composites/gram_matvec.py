"""`gram_matvec`, the product of the normal equations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemv._api import arguments
from jax_gemv._api.arguments import (
    Matrix,
    Options,
    as_array,
    as_matrix,
    compiled_when_eager,
    shape_of,
)
from jax_gemv._api.matvec import broadcast
from jax_gemv._composites.gram import Gram
from jax_gemv._composites.gram_factors import Factor
from jax_gemv._planning.kernels.cpu_sweeps import GRAM
from jax_gemv._planning.selection import refused
from jax_gemv._product.form import KERNEL_TYPES, sum_dtype
from jax_gemv._product.precision import is_algorithm
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._weights.quantized_matrix import QuantizedMatrix


def gram_matvec(
    a: Matrix,
    x: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """`aᴴ @ (weights * (a @ x))`, for matrices `(..., M, K)` and vectors `(..., K)`.

    On a CPU it reads a dense matrix from memory once, where two products read it twice. `a @ x`
    stays in the type of the sums.

    Args:
        a: An array or a `QuantizedMatrix`.
        x: The vectors. Batch dimensions broadcast with those of `a` and `weights`.
        weights: One for each row, `(..., M)`, or a scalar.
        kernel: "cpu_gram" or "xla", to force it.
        precision: As for `matvec`, and so are the remaining arguments.

    Example:
        >>> a = jnp.array([[1.0, 2.0], [3.0, 4.0], [0.0, 1.0]])
        >>> jax_gemv.gram_matvec(a, jnp.array([1.0, -1.0]), weights=jnp.array([1.0, 0.0, 2.0]))
        Array([-1., -4.], dtype=float32)
    """
    options = arguments.options(precision, preferred_element_type, out_sharding, kernel)
    if kernel not in (None, GRAM.name, "xla"):
        raise refused(kernel, "computes a single product", [GRAM.name, "xla"])
    weights = None if weights is None else as_array(weights, "weights")
    return _gram(options, as_matrix(a, "a"), as_array(x, "x"), weights)


def _batch_shape(a: Any, x: Any, weights: Any) -> tuple[int, ...]:
    a_shape, x_shape, w_shape = shape_of(a), shape_of(x), shape_of(weights)
    if len(a_shape) < 2 or not x_shape or a_shape[-1] != x_shape[-1]:
        raise ValueError(
            f"a must have shape (..., M, K) and x (..., K), but they have {a_shape} and {x_shape}."
        )
    if w_shape and w_shape[-1] not in (1, a_shape[-2]):
        raise ValueError(
            f"weights has shape {w_shape}, but a has {a_shape[-2]} rows. Pass one for each row."
        )
    shapes = a_shape[:-2], x_shape[:-1], w_shape[:-1]
    return broadcast("The batch shapes of a, x and weights,", *shapes)


def _why_two(a: Any, x: Any, weights: Any, options: Options) -> str | None:
    """What is known while tracing to rule the one kernel out."""
    if isinstance(a, QuantizedMatrix) or jnp.result_type(a).name not in KERNEL_TYPES:
        return "needs a matrix of floats or complex numbers"
    if weights is not None and jnp.iscomplexobj(weights):
        return "needs real weights"
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves((a, x, weights))]
    if options.out_sharding is not None or any(map(explicit_axes, meshes)):
        return "can't run on a mesh"
    return "takes no algorithm as its precision" if is_algorithm(options.precision) else None


@compiled_when_eager
def _gram(options: Options, a: Any, x: Any, weights: Any) -> jax.Array:
    batch = _batch_shape(a, x, weights)
    promoted, _ = arguments.promote(a, *jax.tree.leaves((x, weights)))
    out_dtype = arguments.result_dtype(promoted, options.out_dtype)
    total = sum_dtype(promoted) if jnp.issubdtype(promoted, jnp.inexact) else out_dtype
    why = _why_two(a, x, weights, options)
    x = jnp.broadcast_to(jnp.asarray(x).astype(total), (*batch, x.shape[-1]))
    if not isinstance(a, QuantizedMatrix):
        a = jnp.asarray(a)
        a = a if a.dtype.name in KERNEL_TYPES and not a.weak_type else a.astype(total)
    factors = []
    if weights is not None:
        weights = jnp.asarray(weights).astype(total if why else jnp.finfo(total).dtype)
        factors = [jnp.broadcast_to(weights, (*weights.shape[:-1], a.shape[-2]))]
    gram = Gram(options.precision, options.kernel, (Factor(),) * len(factors))
    if why is None:
        return gram(a, x, *factors).astype(out_dtype)
    if options.kernel == GRAM.name:
        raise refused(GRAM.name, why, ["xla"])
    shardings = _rows_sharding(a, x), options.out_sharding
    return gram.expand(a, x, *factors, shardings=shardings).astype(out_dtype)


def _rows_sharding(a: Any, x: jax.Array) -> jax.P | None:
    """That of `a @ x` on an explicit mesh: each axis is split as the matrix's is, or as `x`'s."""
    sharding = jax.typeof(jax.tree.leaves(a)[0]).sharding
    if not explicit_axes(sharding.mesh):
        return None
    parts = list(sharding.spec.partitions)
    is_swapped = isinstance(a, QuantizedMatrix) and a.axis == -2
    of_a = [*parts[:-2], parts[-1 if is_swapped else -2]]
    of_x = [*jax.typeof(x).sharding.spec.partitions[:-1], None]
    rank, used = max(len(of_a), len(of_x)), set(jax.tree.leaves(parts))
    of_a, of_x = ([None] * (rank - len(each)) + each for each in (of_a, of_x))
    of_x = [None if used & set(jax.tree.leaves(part)) else part for part in of_x]
    return jax.P(*(mine or other for mine, other in zip(of_a, of_x, strict=True)))
